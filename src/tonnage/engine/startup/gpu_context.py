"""Measures the CUDA context before the KV pool is sized."""

import subprocess
import sys
from dataclasses import replace

from tonnage.core.errors import TonnageError
from tonnage.core.sizes import MIB
from tonnage.planner.hardware.detect import Gpu

# What comes after the measurement: the code of kernels, which loads on first use; cuBLAS's workspaces for the engine's
# thread; and the allocator's rounding of each buffer.
_STILL_TO_COME_BYTES = 192 * MIB


def with_measured_context(gpus: tuple[Gpu, ...], *, here: bool) -> tuple[Gpu, ...]:
    """Measured on the first, and taken for all. Unless the model will run `here`, this process makes no context."""
    free_bytes = _measure_here() if here else _measure_apart()
    if free_bytes is None:
        return gpus
    context_bytes = max(0, gpus[0].free_bytes - free_bytes) + _STILL_TO_COME_BYTES
    return tuple(replace(gpu, context_bytes=max(gpu.context_bytes, context_bytes)) for gpu in gpus)


def _measure_here() -> int | None:
    from tonnage.kernels.cuda.device import free_bytes_beside_context

    return free_bytes_beside_context()


def _measure_apart() -> int | None:
    command = [sys.executable, "-P", "-m", "tonnage.kernels.cuda.device"]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if answer.returncode:
        lines = answer.stderr.strip().splitlines()
        raise TonnageError(lines[-1] if lines else f"starting CUDA ended with status {answer.returncode}")
    words = answer.stdout.split()
    return int(words[-1]) if words else None
