"""The hardware to plan for: this machine's, or GPUs that are named."""
