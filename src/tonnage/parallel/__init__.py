"""Tensor and pipeline parallelism: an executor drives one worker for each rank, in child processes or on Ray."""
