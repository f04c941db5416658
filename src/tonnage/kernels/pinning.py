"""Pins host memory for a GPU's copies, in pieces. Memory that the driver will not pin still works, but more slowly."""

import logging
from collections.abc import Callable
from itertools import pairwise

from tonnage.core.sizes import MIB, format_bytes
from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import HostBytes

logger = logging.getLogger("tonnage")

# WSL2 refuses one registration of about 1 GB, and Linux's drivers one of 512 GiB.
PIECE_BYTES = 512 * MIB


def pieces(memory: HostBytes) -> list[slice]:
    """Its parts between the addresses that are multiples of PIECE_BYTES. No copy may span two registrations."""
    first_cut = -memory.ctypes.data % PIECE_BYTES or PIECE_BYTES
    return [slice(*ends) for ends in pairwise([0, *range(first_cut, len(memory), PIECE_BYTES), len(memory)])]


class PinnedMemory:
    """The host buffers that are registered with the driver. They stay mapped for as long as it knows them."""

    def __init__(self, register: Callable[[int, int], str | None], unregister: Callable[[int], None]) -> None:
        """`register` takes an address and a size, and returns the driver's error if it refuses."""
        self._register, self._unregister = register, unregister
        self._registered: list[HostBytes] = []

    def __bool__(self) -> bool:
        return bool(self._registered)

    def allocate(self, size_bytes: int) -> HostBytes:
        """A buffer of up to PIECE_BYTES is one registration. A copy of a larger one must be cut into its `pieces`."""
        memory, kept = allocate_host(size_bytes), len(self._registered)
        for piece in [memory[part] for part in pieces(memory)] if size_bytes > PIECE_BYTES else [memory]:
            if error := self._register(piece.ctypes.data, len(piece)):
                self.release(kept)  # where the total is limited, the small buffers that come later need it more
                logger.warning(
                    "The NVIDIA driver could not pin %s of host memory (%s), so copies between it and the GPU are "
                    "slower; results are the same",
                    format_bytes(size_bytes),
                    error,
                )
                break
            self._registered.append(piece)
        return memory

    def release(self, kept: int = 0) -> None:
        """Unpin all but the first `kept` registrations. No copy may be under way."""
        while len(self._registered) > kept:
            self._unregister(self._registered[-1].ctypes.data)
            self._registered.pop()
