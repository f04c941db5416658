"""How checkpoints hold quantized modules: for each packing, its tensors and how they become a format's planes."""
