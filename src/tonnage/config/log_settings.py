"""Sets up a server's log from its flags: the level, the format, or a file in Python's `dictConfig` schema."""

import logging
import logging.config
from pathlib import Path
from typing import Any

from tonnage.config import flag_values as read
from tonnage.config.environment import from_environment
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError
from tonnage.core.files.text_files import read_json_object
from tonnage.core.log import JsonFormatter, TimedFormatter, show_log

logger = logging.getLogger("tonnage")


def configure_log(args: ServerArgs) -> None:
    """A file wins over the level and the format, for the loggers that it names. uvicorn's log follows Tonnage's."""
    settings = args.logging_config
    style = JsonFormatter() if settings.get("formatter") == "json" else TimedFormatter()
    show_log(style)
    for handler in logger.handlers:  # under `as-vllm` it has one of its own
        handler.setFormatter(style)
    if level := args.log_level or settings.get("log_level"):
        logger.setLevel(level.upper())
    elif settings.get("configure_logging") is False:  # Python's own default
        logger.setLevel(logging.WARNING)
    uvicorn = logging.getLogger("uvicorn")
    uvicorn.handlers = []
    file = args.log_config_file or settings.get("pylogging_config_file")
    if file := file or from_environment("VLLM_LOGGING_CONFIG_PATH", read.text):
        _apply_file(Path(file).expanduser())
    if not uvicorn.handlers:
        uvicorn.handlers, uvicorn.propagate = list(logger.handlers), logger.propagate


def _apply_file(path: Path) -> None:
    config = read_json_object(path)
    try:
        logging.config.dictConfig(_under_our_names(config))
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise InputError(f"{path} is not a valid logging config: {error}{cause}") from None
    if not logger.handlers:  # or `show_log` would add one
        logger.addHandler(logging.NullHandler())


def _under_our_names(config: dict[str, Any]) -> dict[str, Any]:
    """The logger `vllm` stands for `tonnage`, and vLLM's formatters for the standard one."""
    loggers = dict(config.get("loggers", {}))
    if "vllm" in loggers:
        loggers.setdefault("tonnage", loggers.pop("vllm"))
    formatters = {name: _standard(formatter) for name, formatter in config.get("formatters", {}).items()}
    return {"disable_existing_loggers": False, **config, "loggers": loggers, "formatters": formatters}


def _standard(formatter: dict[str, Any]) -> dict[str, Any]:
    if not str(formatter.get("class", formatter.get("()"))).startswith("vllm."):
        return formatter
    layout = formatter.get("format", formatter.get("fmt", "%(message)s"))
    return {"format": layout.replace("%(fileinfo)", "%(filename)"), "datefmt": formatter.get("datefmt")}
