"""Copies to the device that leave their source free at once, and do not wait for the kernels before them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.sizes import MIB, round_up
from tonnage.kernels.cuda.device import Device

_HALF_BYTES = 16 * MIB  # several steps' metadata, or a few pieces of a checkpoint


class Uploads:
    """Through a pinned buffer, whose halves fill in turn. The host waits only if it gets a whole half ahead."""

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
