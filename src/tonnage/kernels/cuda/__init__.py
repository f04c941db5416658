"""The back end for NVIDIA GPUs: Triton kernels, and cuBLAS for dense GEMMs.

Only `device.py` calls CUDA. With TRITON_INTERPRET=1, all the rest runs on a CPU.
"""
