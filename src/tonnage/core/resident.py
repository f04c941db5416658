"""A process's resident memory, as the kernel counts it."""

from pathlib import Path
from typing import NamedTuple

from tonnage.core.sizes import KIB


class ResidentBytes(NamedTuple):
    now: int
    peak: int


def resident_bytes(pid: int | None = None) -> ResidentBytes:
    """This process's by default. One that has ended has none."""
    try:
        status = Path(f"/proc/{pid or 'self'}/status").read_bytes()
        return ResidentBytes(*(int(status.partition(name)[2].split()[0]) * KIB for name in (b"VmRSS:", b"VmHWM:")))
    except (FileNotFoundError, ProcessLookupError, IndexError):
        return ResidentBytes(0, 0)
