"""Models in GGUF files: their metadata as a config, and their tensors under the names that a family uses."""
