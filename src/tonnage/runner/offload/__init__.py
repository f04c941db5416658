"""Offloading: KV pages and weights that live in host RAM or on disk."""
