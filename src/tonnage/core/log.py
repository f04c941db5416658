"""Tonnage's log. It goes to stderr unless the program has set up logging for itself."""

import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from tonnage.core.sizes import MIB

logger = logging.getLogger("tonnage")

_MAX_UNWRITTEN_CHARS = 1 * MIB
_FLUSH_SECONDS = 0.5


def _print(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # stderr is full or closed, so there is nowhere to say so
        print(line, file=sys.stderr, flush=True)


class _PlainFormatter(logging.Formatter):
    """The message alone, for a command at a terminal. Only a warning or an error names its level."""

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return level + super().format(record)


class TimedFormatter(logging.Formatter):
    """The time and the level, then the message. Its further lines, such as a plan's bars, stay as they are."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")


class JsonFormatter(logging.Formatter):
    """One JSON object on each line."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        message = super().format(record)
        return json.dumps({"asctime": time, "levelname": record.levelname, "name": record.name, "message": message})


class _Fallback(logging.Handler):
    """Falls silent once the root logger has a handler, so that no line is shown twice."""

    write: Callable[[str], None] = staticmethod(_print)
    style: logging.Formatter = _PlainFormatter()

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            self.write(self.style.format(record))


class _BackgroundWriter:
    """A thread that writes lines to a file. If they pile up, new ones are dropped, and a later line says how many."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: list[str] = []
        self._unwritten_chars = self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="tonnage-log", daemon=True).start()

    def write(self, line: str) -> None:
        with self._changed:
            if self._unwritten_chars > _MAX_UNWRITTEN_CHARS:
                self._dropped += 1
            else:
                self._append(line.removesuffix("\n"))

    def drain(self) -> None:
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
            with (
                contextlib.suppress(OSError),
                open(self._descriptor, "w", errors="backslashreplace", closefd=False) as file,
            ):
                file.write(text)
            with self._changed:
                self._unwritten_chars -= len(text)
                if self._dropped:
                    message = f"{self._dropped:,} lines of the log were dropped, as nothing read it"
                    record = logger.makeRecord(logger.name, logging.WARNING, __file__, 0, message, (), None)
                    self._append(_Fallback.style.format(record))
                    self._dropped = 0
                self._changed.notify_all()


def show_log(style: logging.Formatter | None = None) -> None:
    """Make the plan and the warnings visible. A level or a handler that the program chose is left alone."""
    _Fallback.style = style or _Fallback.style
    if logger.level == logging.NOTSET:
        wanted = os.environ.get("TONNAGE_LOGGING_LEVEL") or os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
        logger.setLevel(logging.getLevelNamesMapping().get(wanted.upper(), logging.INFO))
    if not logger.handlers:
        logger.addHandler(_Fallback())


@contextlib.contextmanager
def log_without_blocking() -> Iterator[None]:
    """For a server, which must not stop when nothing reads its log. Other libraries' warnings go the same way."""
    writers = {sys.stderr: _BackgroundWriter(2), sys.stdout: _BackgroundWriter(1)}
    last_resort = logging.lastResort
    _Fallback.write, logging.lastResort = writers[sys.stderr].write, _Fallback(logging.WARNING)
    streams = {handler: handler.stream for handler in _stream_handlers() if handler.stream in writers}
    for handler, stream in streams.items():
        handler.setStream(writers[stream])
    try:
        yield
    finally:
        for writer in writers.values():
            writer.drain()
        for handler, stream in streams.items():
            handler.setStream(stream)
        _Fallback.write, logging.lastResort = staticmethod(_print), last_resort


def _stream_handlers() -> list["logging.StreamHandler[Any]"]:
    """Those that the program, or a logging config, has given the server's loggers."""
    loggers = map(logging.getLogger, ("", "tonnage", "uvicorn", "uvicorn.access", "uvicorn.error"))
    return [handler for each in loggers for handler in each.handlers if type(handler) is logging.StreamHandler]
