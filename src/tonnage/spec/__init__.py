"""`ModelSpec`: a model as frozen data, with its weight and KV layouts, sharding and LoRA as functions of it."""
