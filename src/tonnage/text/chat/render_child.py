"""The child process that renders chat templates, each time under limits on its CPU time and its memory.

A template is a program. It can loop, or multiply a string, and neither can be stopped from another thread.
The parent's side is `render_process.py`. Messages in both directions are pickles, on stdin and stdout.
"""

import os
import pickle
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

from tonnage.core.errors import InputError
from tonnage.text.control_tokens import AddedTokens

OUT_OF_MEMORY_STATUS = 3

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 1  # for a loop in C, which runs no signal handler


class _OutOfTime(BaseException):
    """Not an `Exception`, which would be taken for the template's own."""


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to a whole process group, they must not end its drain
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        parent, template, guard, growth_bytes = pickle.load(requests)
        idle_limit = _data_bytes() + growth_bytes  # a child that has kept more ends, and is started anew
        while True:
            cpu_seconds, heap_bytes = pickle.load(requests)
            limit = idle_limit + heap_bytes
            resource.setrlimit(resource.RLIMIT_DATA, (limit if hard_limit < 0 else min(limit, hard_limit), hard_limit))
            pickle.dump(_answer(template, guard, pickle.load(requests), cpu_seconds, parent), replies)
            has_grown = _data_bytes() > idle_limit
            pickle.dump(has_grown, replies)
            replies.flush()
            if has_grown:
                return
    except EOFError:
        return
    except MemoryError:
        os._exit(OUT_OF_MEMORY_STATUS)


def _answer(template: Any, guard: AddedTokens | None, chat: bytes, cpu_seconds: float, parent: int) -> object:
    """The prompt; or an InputError; or None if the time ran out."""
    deadline = time.process_time() + cpu_seconds

    def tick(*_: object) -> None:
        nonlocal deadline
        if os.getppid() != parent:
            os._exit(0)
        if time.process_time() > deadline:
            deadline = float("inf")
            raise _OutOfTime

    signal.signal(signal.SIGPROF, tick)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds + _GRACE_SECONDS)  # its signal ends the process
            signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
            return template.render(pickle.loads(chat), guard)
        finally:
            deadline = float("inf")
    except _OutOfTime:
        return None
    except MemoryError:
        raise
    except InputError as error:
        return InputError(str(error).replace(guard.mark, "") if guard else str(error), error.param)
    except Exception as error:  # such as a RecursionError, or an object that cannot be rebuilt here
        return InputError(f"the messages cannot be rendered: {type(error).__name__}: {error}", "messages")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _data_bytes() -> int:
    """What RLIMIT_DATA limits, and the stack."""
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
