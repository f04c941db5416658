"""Shows how far a load has come: a bar on a terminal, and a line now and then in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tonnage.core.sizes import format_bytes

logger = logging.getLogger("tonnage")

_LOG_INTERVAL_SECONDS = 5


@contextlib.contextmanager
def loading_progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each further count of bytes."""
    if sys.stderr is not None and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(f"Loading {format_bytes(total_bytes)}", total=total_bytes)
            yield lambda size_bytes: bar.advance(task, size_bytes)
        return

    done_bytes, logged_at = 0, time.monotonic()

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes, logged_at
        done_bytes += size_bytes
        if time.monotonic() - logged_at >= _LOG_INTERVAL_SECONDS:
            logger.info("Loading: %s of %s", format_bytes(done_bytes), format_bytes(total_bytes))
            logged_at = time.monotonic()

    yield advance
