import os

# The tests' tensors are tiny, and torch's threads would spin against the engine's.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Triton's kernels run under its interpreter, and a machine's GPUs stay out of plans. `make test-gpu` sets this to 0.
if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
