"""Quantization settings: which matrices are quantized, and in what format."""
