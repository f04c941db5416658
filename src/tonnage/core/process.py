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


def status_bytes(*names: str, pid: int | None = None, proc: Path | str = "/proc") -> list[int]:
    """Sizes from /proc/PID/status, such as VmRSS; this process's by default. One that is missing is 0."""
    try:
        status = Path(f"{proc}/{pid or 'self'}/status").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        status = b""
    values = (status.partition(f"\n{name}:".encode())[2].split(maxsplit=1) for name in names)
    return [int(words[0]) * KIB if words else 0 for words in values]


def resident_bytes(pid: int | None = None) -> ResidentBytes:
    """This process's by default. One that has ended has none."""
    return ResidentBytes(*status_bytes("VmRSS", "VmHWM", pid=pid))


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


_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run their handlers when the block ends. A signal that is repeated after 10 s of waiting is handled at once."""
    is_main = threading.current_thread() is threading.main_thread()  # no other thread runs handlers
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)  # here, as `plan` also runs where SIGALRM is absent
    current = {number: signal.getsignal(number) for number in signals if is_main}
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


def allow_many_open_files() -> None:
    """The usual soft limit of 1,024 is too few for a server's connections, or for those of its load test."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource  # which Windows lacks

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
