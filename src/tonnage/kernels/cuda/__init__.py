"""The back end for NVIDIA GPUs: Triton kernels, cuBLAS for dense GEMMs, and other libraries where they suit.

Only `device.py` and `libraries/calls.py` call CUDA. With TRITON_INTERPRET=1, all the rest runs on a CPU.
"""
