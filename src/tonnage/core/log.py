"""Tonnage's log. It goes to stderr unless the program has set up logging for itself."""

import logging
import os
import sys

logger = logging.getLogger("tonnage")


class _Fallback(logging.Handler):
    """Falls silent once the root logger has a handler, so that no line is shown twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            try:
                print(level + self.format(record), file=sys.stderr, flush=True)
            except (OSError, ValueError):
                self.handleError(record)


def show_log() -> None:
    """Make the plan and the warnings visible. A level or a handler that the program chose is left alone."""
    if logger.level == logging.NOTSET:
        wanted = os.environ.get("TONNAGE_LOGGING_LEVEL") or os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
        logger.setLevel(logging.getLevelNamesMapping().get(wanted.upper(), logging.INFO))
    if not logger.handlers:
        logger.addHandler(_Fallback())
