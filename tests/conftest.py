import os

# The tests' tensors are tiny, and torch's threads would spin against the engine's.
os.environ.setdefault("OMP_NUM_THREADS", "1")
