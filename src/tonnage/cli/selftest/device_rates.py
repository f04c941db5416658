"""The GPU's own limits: how fast it copies, and how fast cuBLAS multiplies. It is a child's task."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing

import torch

from tonnage.kernels.cuda.device import Device, open_device


def measure_rates(send: Callable[..., None], copy_bytes: int, side: int) -> None:
    """A copy counts the bytes read and those written. `side` is that of the square matrices."""
    with closing(open_device()) as device:
        chip = device.chip
        send(name="device", architecture=f"sm_{chip.architecture}", processors=chip.processors, cuda=torch.version.cuda)
        source, target = device.allocate(2 * copy_bytes).view(2, -1)
        seconds = median_seconds(lambda: target.copy_(source), device, in_a_row=8)
        send(name="copy", gb_per_s=2 * copy_bytes / seconds / 1e9)
        out, x, weights = torch.randn(3, side, side, dtype=torch.float16, device=device.place)
        seconds = median_seconds(lambda: device.multiply(out, x, weights), device, in_a_row=8)
        send(name="cuBLAS in fp16", tflop_per_s=2 * side**3 / seconds / 1e12)


def median_seconds(work: Callable[[], object], device: Device, repeats: int = 5, in_a_row: int = 1) -> float:
    """After one run that warms up."""
    seconds = []
    for _ in range(1 + repeats):
        device.mark()()
        started = time.perf_counter()
        for _ in range(in_a_row):
            work()
        device.mark()()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:]) / in_a_row
