"""The entry point: choose a command, and turn its errors into a line and an exit status."""

import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from tonnage import __version__
from tonnage.core.errors import DoesNotFitError, InputError, TonnageError
from tonnage.core.log import show_log
from tonnage.core.packages import MissingExtraError, require_linux


class Command(NamedTuple):
    """A command of `tonnage`."""

    module: str  # in this package; it has a function `run`
    meaning: str
    needs_linux: bool = True


COMMANDS = {
    "serve": Command("serve", "serve a model on OpenAI's and vLLM's routes"),
    "plan": Command("plan", "show where every byte would go, without loading the model", needs_linux=False),
    "doctor": Command("doctor", "say why vLLM ran out of memory, from its log", needs_linux=False),
    "selftest": Command("selftest.command", "check the kernels on this machine, and measure memory and speed"),
    "chat": Command("chat.command", "talk to a model, or to a server, in the terminal", needs_linux=False),
    "run-batch": Command("batch.command", "answer a file of requests"),
    "bench": Command("bench.command", "`bench serve`: put a server under load, and time it", needs_linux=False),
    "as-vllm": Command("as_vllm", "run a program that was written for vLLM, on Tonnage"),
}
INTERRUPTED = 130
_WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None, on_missing_extra: Callable[[str], None] | None = None) -> int:
    """Returns the exit status. `make serve` passes `on_missing_extra`, to install an extra and start again."""
    _reopen_closed_streams()
    show_log()
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # the locale may lack a character, and a pipe may carry any bytes
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except TonnageError as error:
        if on_missing_extra and isinstance(error, MissingExtraError):
            on_missing_extra(error.extra)
        print(error if isinstance(error, DoesNotFitError) else f"tonnage: error: {error}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        if error.errno != errno.EPIPE:  # as in `tonnage plan ... | head`
            print(f"tonnage: error: cannot write {error.filename or 'the output'}: {error.strerror}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)  # a load or a download may be under way on another thread; neither leaves anything


def _reopen_closed_streams() -> None:
    """Python leaves them as None, and the next file that is opened would take their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _run(words: list[str]) -> int:
    if words[:1] in (["--version"], ["-v"], ["-V"]):
        print(f"tonnage {__version__}")
        return 0
    if not words or words[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if words else sys.stderr)
        return 0 if words else InputError.exit_status
    if words[0] not in COMMANDS and _begins_serve_arguments(words[0]):
        words.insert(0, "serve")
    if words[0] not in COMMANDS:
        raise InputError(f"there is no command {words[0]!r}: use {', '.join(COMMANDS)} or --version")
    command = COMMANDS[words[0]]
    if command.needs_linux:
        require_linux(f"`tonnage {words[0]}`")
    status: int = import_module(f"tonnage.cli.{command.module}").run(words[1:])
    return status


def _begins_serve_arguments(word: str) -> bool:
    """vLLM's image has `serve` in its entry point, so a pod's arguments begin with a flag or with the model."""
    return word.startswith("-") or "/" in word or os.path.isdir(word)


def _usage() -> str:
    commands = "\n".join(f"  {name:<11}{command.meaning}" for name, command in COMMANDS.items())
    return f"usage: tonnage COMMAND MODEL|LOG [flags]\n\n{commands}\n\nFlags are vLLM's: see `tonnage COMMAND --help`."
