"""Sequences, pages, tiers and the prefix cache. Integers only: nothing here holds a tensor."""
