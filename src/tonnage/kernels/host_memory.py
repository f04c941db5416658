"""Host memory: large page-aligned buffers, and the copies of a back end whose device is the host."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import DoesNotFitError
from tonnage.core.sizes import MIB, format_bytes
from tonnage.kernels.interface import CopyStream, HostBytes, Tensor

_MADV_POPULATE_WRITE = 23  # from Linux 5.14; older kernels refuse it, and pages then come when they are written
_POPULATED_BYTES = 16 * MIB  # in one call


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


class HostCopyStream:
    """The `CopyStream` of a CPU. Its copies are done on return, so there is nothing to put in order."""

    def upload(self, target: Tensor, source: Tensor) -> None:
        np.copyto(np.asarray(target), np.asarray(source))  # which skips a copy of memory onto itself

    download = upload

    def wait(self) -> None: ...

    wait_for_compute = make_compute_wait = wait


class HostCopies:
    """The part of a back end on a CPU that moves pages and layers."""

    def allocate_pinned(self, size_bytes: int) -> HostBytes:
        return allocate_host(size_bytes)

    def populating(self, buffer: Tensor) -> contextlib.AbstractContextManager[None]:
        return populating(np.asarray(buffer))

    def read(self, tensor: Tensor) -> Callable[[], NDArray[np.float32]]:
        rows = np.asarray(tensor).copy()
        return lambda: rows

    def copy_stream(self) -> CopyStream:
        return HostCopyStream()

    def copy_pages(self, pool: Tensor, slots: Tensor, staged: Tensor, *, inward: bool) -> None:
        for slot, outside in zip(slots.tolist(), staged, strict=True):
            target, source = (pool[slot], outside) if inward else (outside, pool[slot])
            target[:] = source

    def close(self) -> None:
        """Nothing outlives its buffers."""


@contextlib.contextmanager
def populating(memory: HostBytes) -> Iterator[None]:
    """Have another thread make the pages resident, in order, ahead of a caller that is about to fill them all."""
    advise, done = ctypes.CDLL(None).madvise, threading.Event()  # unlike mmap's method, it releases the GIL

    def populate() -> None:
        for start in range(0, len(memory), _POPULATED_BYTES):
            some = memory[start : start + _POPULATED_BYTES]
            if done.is_set() or advise(
                ctypes.c_void_p(some.ctypes.data), ctypes.c_size_t(len(some)), _MADV_POPULATE_WRITE
            ):
                return

    thread = threading.Thread(target=populate, name="tonnage-populate")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
