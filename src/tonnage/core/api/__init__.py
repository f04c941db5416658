"""The types of vLLM's Python API: parameters, prompts and outputs."""
