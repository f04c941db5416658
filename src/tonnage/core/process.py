"""This process: its resident memory, its heap, its forks and its signals."""

import contextlib
import ctypes
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from tonnage.core.sizes import KIB


class ResidentBytes(NamedTuple):
    """A process's resident set size, now and at its peak."""

    now: int
    peak: int


def resident_bytes(pid: int | None = None) -> ResidentBytes:
    """This process's by default. One that has ended has none."""
    try:
        status = Path(f"/proc/{pid or 'self'}/status").read_bytes()
        return ResidentBytes(*(int(status.partition(name)[2].split()[0]) * KIB for name in (b"VmRSS:", b"VmHWM:")))
    except (FileNotFoundError, ProcessLookupError, IndexError):
        return ResidentBytes(0, 0)


def return_free_memory() -> None:
    """glibc keeps what a thread frees for that thread, where it would stay resident after its lease has ended."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


FORKED = (
    "this engine belongs to the process that created it, and a forked child cannot use it: "
    "create the engine in the child, or send the work to the parent"
)


def finalize_in_this_process(owner: object, clean_up: Callable[[], None]) -> Callable[[], None]:
    """`weakref.finalize`, except that it does nothing in a forked child, whose exit must leave the parent alone."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: clean_up() if os.getpid() == pid else None)


_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run their handlers when the block ends. A signal that is repeated after 10 s of waiting is handled at once."""
    is_main = threading.current_thread() is threading.main_thread()  # no other thread runs handlers
    current = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    handlers = {number: handler for number, handler in current.items() if callable(handler)}
    first_arrivals: dict[signal.Signals, float] = {}
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        name, now = signal.Signals(number), time.monotonic()
        if not is_deferring or now - first_arrivals.setdefault(name, now) > _PATIENCE_SECONDS:
            first_arrivals.pop(name, None)
            handlers[name](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            for number in reversed(handlers):  # Ctrl-C comes back last, so that it cannot cut this loop short
                signal.signal(number, handlers[number])
        finally:
            is_deferring = False
        for number in first_arrivals:
            handlers[number](number, None)
