"""This process's resident memory, as the kernel counts it."""

from pathlib import Path
from typing import NamedTuple

from tonnage.core.sizes import KIB


class ResidentBytes(NamedTuple):
    now: int
    peak: int


def resident_bytes() -> ResidentBytes:
    status = Path("/proc/self/status").read_bytes()
    return ResidentBytes(*(int(status.partition(name)[2].split()[0]) * KIB for name in (b"VmRSS:", b"VmHWM:")))
