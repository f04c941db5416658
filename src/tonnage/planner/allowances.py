"""What importing a large library adds to a process's resident memory."""

from tonnage.core.sizes import MIB

# The first is measured, with the CPU-only build; the second is an estimate for the usual one, with its CUDA libraries.
_CPU_ONLY_TORCH_BYTES, _TORCH_BYTES = 200 * MIB, 560 * MIB

# Beyond torch: a model's classes, the parts of torch and Triton that they import, and the code that a first forward
# pass touches. It measures 210 MiB with transformers 5.27 and torch 2.13.
TRANSFORMERS_BYTES = 240 * MIB


def torch_bytes(cpu_only_build: bool) -> int:
    """For a process that computes on a CPU."""
    return _CPU_ONLY_TORCH_BYTES if cpu_only_build else _TORCH_BYTES
