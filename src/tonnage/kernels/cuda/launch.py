"""Starting work on a GPU: compiled and bound kernels, the operations made of them, their scratch, and uploads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.sizes import MIB, round_up
from tonnage.kernels.cuda.device import Device, Grid
from tonnage.kernels.interface import NormWeight, Routes, StepSize

Work = Callable[[StepSize], None]

_HALF_BYTES = 16 * MIB  # several steps' metadata, or a few pieces of a checkpoint


class Kernel:
    """A compiled Triton kernel, bound to its arguments."""

    def __init__(self, device: Device, function: Any, *, warps: int = 4, stages: int = 1, **arguments: object) -> None:
        self._arguments = tuple(arguments.pop(name) for name in function.arg_names)
        assert not arguments, f"{function.__name__} takes no {list(arguments)}"
        self._start = device.compile(function, self._arguments, warps, stages)

    def start(self, grid: Grid, *leading: object) -> None:
        """`leading` replaces the first arguments."""
        if all(grid):
            self._start(grid, leading + self._arguments[len(leading) :])

    def over(self, grid: Callable[[StepSize], Grid]) -> Work:
        return lambda size: self.start(grid(size))


class Operand(NamedTuple):
    """The input of a GEMM: it reads norm(x) from `buffer`, as [vector, value] in the type of its weights."""

    x: torch.Tensor
    norm: NormWeight | None
    buffer: torch.Tensor
    suffices: bool = False  # nothing reads x itself, so it need not be stored


@dataclass(frozen=True)
class Operation:
    """A recorded call. One that ends with a GEMM's x in its registers writes the operand too, and saves a pass."""

    # From whether its own operand has been written, and the next one's if it is to write that.
    bind: Callable[[bool, Operand | None], list[Work]]
    takes: Operand | None = None
    gives: torch.Tensor | None = None
    gives_norms: bool = False
    routes: Routes | None = None  # it takes and gives only the choices that these list

    @classmethod
    def of(cls, *works: Work) -> "Operation":
        return cls(lambda _written, _following: list(works))

    def spending(self) -> "Operation":
        """The same operation, as the last one that reads its x."""
        return replace(self, takes=self.takes and self.takes._replace(suffices=True))

    def operand_for(self, following: "Operation") -> Operand | None:
        out, operand = self.gives, following.takes
        if out is None or operand is None or (operand.norm and not self.gives_norms):
            return None
        if self.routes and not (following.routes and following.routes.starts.is_set_to(self.routes.starts)):
            return None
        same = (out.data_ptr(), out.shape, out.stride()) == (operand.x.data_ptr(), operand.x.shape, operand.x.stride())
        return operand if same else None


class Scratch:
    """The kernels' workspace: those of the plan's buffers whose content lasts for one operation."""

    def __init__(self, device: Device, sizes: Mapping[str, int]) -> None:
        self._device, self._sizes = device, sizes
        self._buffers: dict[str, torch.Tensor] = {}

    def has(self, name: str) -> bool:
        return name in self._sizes

    def capacity(self, name: str, dtype: torch.dtype) -> int:
        return self._sizes[name] // dtype.itemsize

    def take(self, name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > self._sizes[name]:
            raise ValueError(f"{name} has {self._sizes[name]} bytes, too few for {list(shape)} of {dtype}")
        if name not in self._buffers:
            self._buffers[name] = self._device.allocate(self._sizes[name])
        return self._buffers[name][:size_bytes].view(dtype).view(shape)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Uploads:
    """Asynchronous copies to the device, which free their source at once and do not wait for the kernels before them.

    They pass through a pinned buffer, whose halves fill in turn. The host waits only if it gets a whole half ahead.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._filling, self._draining = device.allocate_pinned(2 * _HALF_BYTES).reshape(2, -1)
        self._drained: Callable[[], None] = lambda: None
        self._used = 0

    def send(self, target: torch.Tensor, values: NDArray[Any]) -> None:
        """The target is contiguous, and as large as the values."""
        source, place = np.ascontiguousarray(values).reshape(-1).view(np.uint8), target.view(-1).view(torch.uint8)
        assert len(source) == len(place)
        for start in range(0, len(source), _HALF_BYTES):
            piece = source[start : start + _HALF_BYTES]
            if self._used + len(piece) > _HALF_BYTES:
                self._drained()
                self._filling, self._draining = self._draining, self._filling
                self._drained, self._used = self._device.mark(), 0
            pinned = self._filling[self._used : self._used + len(piece)]
            pinned[:] = piece
            place[start : start + len(piece)].copy_(torch.from_numpy(pinned), non_blocking=True)
            self._used += round_up(len(piece), 64)
