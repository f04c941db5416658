"""Kernels from libraries: Humming for quantized GEMMs, torch's attention for long prefills, and FLA for the delta rule.

Only `calls.py` calls them. A call that a library cannot take goes to our own kernel.
"""
