"""The parent's side of a process that renders chat templates: see `render_child.py`."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.sizes import KIB
from tonnage.text.chat.render_child import OUT_OF_MEMORY_STATUS
from tonnage.text.chat.template import Chat
from tonnage.text.control_tokens import AddedTokens

# It runs without `site`, whose hooks can import whole libraries, and without OpenSSL, which takes 4 MiB.
_START = """
import sys
sys.path[:], sys.modules["_hashlib"] = sys.argv[1:], None
from tonnage.text.chat.render_child import main
main()
"""
# glibc then gives large blocks back as soon as they are freed.
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(64 * KIB), "MALLOC_TRIM_THRESHOLD_": str(128 * KIB)}


class OutOfTimeError(Exception):
    """A render took more CPU time than it was given."""


class OutOfMemoryError(Exception):
    """A render took more memory than it was given."""


class RenderProcess:
    """A rendering child process, started on first use. For one thread at a time, but `kill` is for any."""

    def __init__(self, template: Chat, guard: AddedTokens | None, growth_bytes: int = 0) -> None:
        """`growth_bytes` is how much the child may keep from its renders, as a heap does."""
        self._setup = (template, guard, growth_bytes)
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.pid if child else None

    def render(self, pickled_chat: bytes, cpu_seconds: float, heap_bytes: int) -> str:
        if self._child and self._child.poll() is not None:
            self.close()
        is_new = self._child is None
        child = self._child = self._child or _start()
        assert child.stdin and child.stdout
        must_end = True
        try:
            if is_new:
                pickle.dump((os.getpid(), *self._setup), child.stdin)
            pickle.dump((cpu_seconds, heap_bytes), child.stdin)
            pickle.dump(pickled_chat, child.stdin)
            child.stdin.flush()
            answer, must_end = pickle.load(child.stdout), pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _cause_of_death(child.wait()) from None
        finally:
            if must_end:
                self.close()
        if answer is None:
            raise OutOfTimeError
        if isinstance(answer, InputError):
            raise answer
        return str(answer)

    def kill(self) -> None:
        """Fails the render that is in progress."""
        if child := self._child:
            child.kill()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:  # which closes its pipes, and waits for it
                child.kill()


def _start() -> "subprocess.Popen[bytes]":
    path = [str(Path(__file__).parents[3]), *filter(None, sys.path)]
    command = [sys.executable, "-S", "-P", "-c", _START, *path]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _ENVIRONMENT)
    except OSError as error:
        raise TonnageError(f"the process that renders the chat template cannot start: {error.strerror}") from None


def _cause_of_death(status: int) -> Exception:
    if status == -signal.SIGVTALRM:
        return OutOfTimeError()
    if status in (OUT_OF_MEMORY_STATUS, -signal.SIGSEGV, -signal.SIGABRT):  # C code need not survive a refused malloc
        return OutOfMemoryError()
    return TonnageError(f"the process that renders the chat template ended with status {status}")
