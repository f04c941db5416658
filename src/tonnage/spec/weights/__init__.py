"""Weights: their specs, their quantized formats, and their sizes in memory."""
