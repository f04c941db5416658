"""Shows how many requests have finished: a bar at a terminal, and otherwise a line in the log now and then."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

logger = logging.getLogger("tonnage")

_LINE_SECONDS = 10


@contextlib.contextmanager
def progress(total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields a function to call when one more has finished."""
    if not sys.stderr.isatty():
        yield _Lines(total, done).advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = ("Requests", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left:", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)


class _Lines:
    def __init__(self, total: int, done: int) -> None:
        self._total = total
        self._done = self._shown = done
        self._shown_at = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        seconds = time.monotonic() - self._shown_at
        if seconds >= _LINE_SECONDS:
            rate, share = (self._done - self._shown) / seconds, self._done / self._total
            logger.info("%s", f"Requests: {self._done:,} of {self._total:,} ({share:.0%}), {rate:,.2f} a second")
            self._shown, self._shown_at = self._done, time.monotonic()
