"""What the library paths share: arrays in the scratch buffer `sums`, and the division of a step's spans."""

import math
from collections.abc import Callable, Sequence

import torch

from tonnage.core.sizes import round_up
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Scratch, Work
from tonnage.kernels.cuda.libraries.sizes import ALIGN_BYTES
from tonnage.kernels.interface import StepSize
from tonnage.kernels.spans import LONG_SPAN_ROWS, Span


class Workspace:
    """Hands out arrays that lie one after another in `sums`."""

    def __init__(self, scratch: Scratch) -> None:
        self._free = scratch.take("sums", torch.uint8, scratch.capacity("sums", torch.uint8))

    @property
    def free_bytes(self) -> int:
        return len(self._free)

    def take(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > self.free_bytes:
            raise ValueError(f"sums has {self.free_bytes} bytes left, too few for {list(shape)} of {dtype}")
        array, self._free = self._free[:size_bytes], self._free[round_up(size_bytes, ALIGN_BYTES) :]
        return array.view(dtype).view(shape)


def may_prefill(device: Device, scratch: Scratch, operation: str, name: str) -> bool:
    """Whether the plan has room for a candidate, and it may be used. An fp32 model's plan has none."""
    return scratch.has("library_outputs") and device.choice.uses(operation, name)


class SharedSpans:
    """Divides a step's spans between a library and our kernel. In the table `short`, the library's have no rows."""

    def __init__(self, scratch: Scratch, spans: torch.Tensor, takes: Callable[[Span], bool]) -> None:
        self._spans, self._takes = spans, takes
        self._output_bytes = scratch.capacity("library_outputs", torch.uint8)
        self.short = torch.zeros_like(spans)

    def taken(self, size: StepSize) -> list[tuple[int, Span]]:
        return [(i, span) for i, span in enumerate(size.spans) if span[1] >= LONG_SPAN_ROWS and self._takes(span)]

    def work(self, whole: Sequence[Work], rest: Sequence[Work], library: Callable[[int, Span], None]) -> Work:
        """`whole` is our kernel on the step's own table, and `rest` on `short`. Ours runs first."""
        # torch keeps the block, and cuts the library's tensors from it. Grown call by call, its cache would hold more.
        torch.empty(self._output_bytes, dtype=torch.uint8, device=self.short.device)

        def run(size: StepSize) -> None:
            taken = self.taken(size)
            if taken and len(taken) < size.sequences:
                self.short.copy_(self._spans)
                for index, _ in taken:
                    self.short[index, 1].zero_()
            for work in whole if not taken else rest if len(taken) < size.sequences else ():
                work(size)
            for index, span in taken:
                library(index, span)

        return run
