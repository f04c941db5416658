"""Paged attention on a GPU, and the KV cache that it reads."""
