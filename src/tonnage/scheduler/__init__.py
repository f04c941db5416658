"""Continuous batching and the paged KV cache: sequences, pages, tiers and the prefix cache. It holds no tensor."""
