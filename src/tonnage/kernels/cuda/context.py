"""Measures what a process takes on a GPU before it allocates anything of the plan.

As a program, it prints the free bytes that are left, for a server whose ranks run in other processes.
"""

import sys

import torch

from tonnage.core.errors import TonnageError
from tonnage.kernels.cuda.device import CudaDevice, open_device


def free_bytes_beside_context() -> int | None:
    """With CUDA and cuBLAS started; None under the interpreter."""
    device = open_device()
    if not isinstance(device, CudaDevice):
        return None
    device.trim()
    return int(torch.cuda.mem_get_info(device.place)[0])


if __name__ == "__main__":
    try:
        print(free_bytes_beside_context() or "")
    except TonnageError as error:
        sys.exit(str(error))
