"""Tonnage's log. It goes to stderr unless the program has set up logging for itself."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator

from tonnage.core.sizes import MIB

logger = logging.getLogger("tonnage")

_MAX_UNWRITTEN_CHARS = 1 * MIB
_FLUSH_SECONDS = 0.5


def _print(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # stderr is full or closed, so there is nowhere to say so
        print(line, file=sys.stderr, flush=True)


class _Fallback(logging.Handler):
    """Falls silent once the root logger has a handler, so that no line is shown twice."""

    write: Callable[[str], None] = staticmethod(_print)

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            self.write(level + self.format(record))


class _BackgroundWriter:
    """A thread that writes lines to stderr. If they pile up, new ones are dropped, and a later line says how many."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._unwritten_chars = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="tonnage-log", daemon=True).start()

    def write(self, line: str) -> None:
        with self._changed:
            if self._unwritten_chars > _MAX_UNWRITTEN_CHARS:
                self._dropped += 1
            else:
                self._append(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_chars, _FLUSH_SECONDS)

    def _append(self, line: str) -> None:
        self._lines.append(f"{line}\n")
        self._unwritten_chars += len(line) + 1
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                text, self._lines = "".join(self._lines), []
            # Not through sys.stderr, whose lock a blocked write would hold when the interpreter exits.
            with contextlib.suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
                stderr.write(text)
            with self._changed:
                self._unwritten_chars -= len(text)
                if self._dropped:
                    self._append(f"warning: {self._dropped:,} lines of the log were dropped, as nothing read it")
                    self._dropped = 0
                self._changed.notify_all()


def show_log() -> None:
    """Make the plan and the warnings visible. A level or a handler that the program chose is left alone."""
    if logger.level == logging.NOTSET:
        wanted = os.environ.get("TONNAGE_LOGGING_LEVEL") or os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
        logger.setLevel(logging.getLevelNamesMapping().get(wanted.upper(), logging.INFO))
    if not logger.handlers:
        logger.addHandler(_Fallback())


@contextlib.contextmanager
def log_without_blocking() -> Iterator[None]:
    """For a server, which must not stop when nothing reads its log. Other libraries' warnings go the same way."""
    writer, last_resort = _BackgroundWriter(), logging.lastResort
    _Fallback.write, logging.lastResort = writer.write, _Fallback(logging.WARNING)
    try:
        yield
    finally:
        writer.flush()
        _Fallback.write, logging.lastResort = staticmethod(_print), last_resort
