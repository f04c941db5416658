"""The loop (schedule, run, commit) and vLLM's Python API on top of it."""
