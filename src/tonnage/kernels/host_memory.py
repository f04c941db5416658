"""Large host buffers, and the copies of a device that is host memory too."""

import contextlib
import mmap

import numpy as np

from tonnage.core.errors import DoesNotFitError
from tonnage.core.sizes import format_bytes
from tonnage.kernels.interface import HostBytes, Lane, Tensor


def allocate_host(size_bytes: int) -> HostBytes:
    """Zeroed, page-aligned, and not resident until touched. Huge pages read about a tenth faster."""
    try:
        memory = mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise DoesNotFitError(
            f"the system refused {format_bytes(size_bytes)} of memory ({error.strerror}); "
            "raise `ulimit -v`, or set --memory-limit below it"
        ) from None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size_bytes)


class HostLane:
    """Its copies are done on return, so there is nothing to put in order."""

    def upload(self, target: Tensor, source: Tensor) -> None:
        np.copyto(np.asarray(target), np.asarray(source))  # which skips a copy of memory onto itself

    download = upload

    def wait(self) -> None: ...

    follow_kernels = lead_kernels = wait


class HostCopies:
    """The part of a back end on a CPU that moves pages and layers."""

    def allocate_pinned(self, size_bytes: int) -> HostBytes:
        return allocate_host(size_bytes)

    def lane(self) -> Lane:
        return HostLane()

    def copy_pages(self, pool: Tensor, slots: Tensor, staged: Tensor, *, inward: bool) -> None:
        for slot, outside in zip(slots.tolist(), staged, strict=True):
            target, source = (pool[slot], outside) if inward else (outside, pool[slot])
            target[:] = source

    def close(self) -> None:
        """Nothing outlives its buffers."""
