"""OpenAI's and vLLM's routes, metrics and the memory page."""
