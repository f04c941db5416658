"""A probe of this machine's RAM bandwidth. It needs neither NumPy nor our kernels, which `plan` does without."""

import contextlib
import ctypes
import functools
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

from tonnage.core.sizes import GIB, MIB
from tonnage.planner.hardware.detect import Hardware
from tonnage.planner.hardware.linux import Machine

_MIN_BYTES, _MAX_BYTES = 256 * MIB, GIB
_SECONDS = 0.2  # of reading; the best pass counts


def measure_ram_gb_s(hardware: Hardware) -> float | None:
    """What all the threads read together. None if there is no room for a buffer that overflows the caches."""
    size_bytes = min(_MAX_BYTES, max(_MIN_BYTES, 3 * Machine().largest_cache_bytes()))
    return _read_gb_s(hardware.threads, size_bytes) if 2 * size_bytes <= hardware.available_bytes else None


@functools.cache
def _read_gb_s(threads: int, size_bytes: int) -> float | None:
    """Each thread compares the halves of its part, since libc does that with the widest loads, and without the GIL."""
    try:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        return None
    with memory, ThreadPoolExecutor(threads) as pool:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # as for weights
        first = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        half_bytes = size_bytes // (2 * threads * mmap.PAGESIZE) * mmap.PAGESIZE
        parts = [first + 2 * half_bytes * thread for thread in range(threads)]
        compare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
            ("memcmp", ctypes.CDLL(None))
        )
        list(pool.map(lambda part: ctypes.memset(part, 1, 2 * half_bytes), parts))  # unwritten pages are all one page
        passes: list[float] = []
        while len(passes) < 2 or sum(passes) < _SECONDS:
            started = time.perf_counter()
            list(pool.map(lambda part: compare(part, part + half_bytes, half_bytes), parts))
            passes.append(time.perf_counter() - started)
    return float(f"{2 * half_bytes * threads / min(passes) / 1e9:.2g}")
