"""Holds back the signals whose Python handlers raise, such as Ctrl-C, while state is half changed."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Run their handlers when the block ends. A signal that is repeated after 10 s of waiting is handled at once."""
    is_main = threading.current_thread() is threading.main_thread()  # no other thread runs handlers
    handlers = {number: handler for number in _SIGNALS if is_main and callable(handler := signal.getsignal(number))}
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
