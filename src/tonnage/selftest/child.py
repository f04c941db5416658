"""Runs a function in a child process with a time limit, and passes on what it reports. As a module, it is the child.

A bad access ruins a CUDA context, and a kernel that hangs cannot be stopped, so only a process of its own can try one.
"""

import contextlib
import json
import math
import os
import pickle
import pkgutil
import resource
import select
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Literal, NamedTuple

_POLL_SECONDS = 0.25
_LOG_TAIL_BYTES = 2000


class Task(NamedTuple):
    """A function for a child to run. It takes `send`, which reports its keyword arguments, and then these."""

    function: str  # module:name, so that the parent need not import it
    arguments: Sequence[object] = ()
    environment: Mapping[str, str] = {}


class Ending(NamedTuple):
    """How a child ended, if not well."""

    # `killed` is from outside, as when RAM runs out. One that `hung` fell silent; one that is `late` was still at work.
    kind: Literal["raised", "crashed", "killed", "hung", "late"]
    message: str
    error_type: str = ""
    log: str = ""  # the end of its output


_LATE, _GONE = Ending("late", "ran out of time"), Ending("crashed", "crashed")


def run_apart(
    task: Task, receive: Callable[[dict[str, Any]], None], total_seconds: float, silent_seconds: float = math.inf
) -> Ending | None:
    """The limits are for the whole task, and for the time between two reports."""
    if total_seconds <= 0:
        return _LATE
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with contextlib.ExitStack() as stack:
        try:
            log = stack.enter_context(open(os.memfd_create("log"), "w+b"))
            reading, writing = os.pipe()
            reports = stack.enter_context(open(reading, "rb", buffering=0))
            with open(writing, "wb"):
                child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(writing)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"PYTHONPATH": paths, **task.environment},
                    pass_fds=[writing],
                    process_group=0,  # which holds its compilers too, and is out of a terminal's Ctrl-C
                )
        except OSError as error:
            return Ending("killed", f"could not start ({error.strerror})")
        try:
            with contextlib.suppress(BrokenPipeError):
                assert child.stdin
                pickle.dump(pickle.dumps((task.function, task.arguments)), child.stdin)
                child.stdin.flush()
            ending = _follow(reports, receive, time.monotonic() + total_seconds, silent_seconds)
        finally:
            status = _stop(child)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        ending = _death(status) if ending is _GONE else ending
        return ending and ending._replace(log=log.read().decode(errors="replace"))


def _follow(
    reports: IO[bytes], receive: Callable[[dict[str, Any]], None], deadline: float, silent_seconds: float
) -> Ending | None:
    """It counts silence by its own turns, so time in which this process was suspended does not count."""
    poller, waited, unread = select.poll(), 0.0, b""
    poller.register(reports, select.POLLIN)
    while waited < silent_seconds:
        if time.monotonic() > deadline:
            return _LATE
        if not poller.poll(1000 * _POLL_SECONDS):
            waited += _POLL_SECONDS
            continue
        if not (data := reports.read(1 << 16)):
            return _GONE
        waited, (*lines, unread) = 0, (unread + data).split(b"\n")
        for report in map(json.loads, lines):
            if "ended" in report:
                return Ending("raised", report["message"], report["ended"]) if report["ended"] else None
            receive(report)
    return Ending("hung", f"did not finish in {silent_seconds:g} s")


def _stop(child: subprocess.Popen[bytes]) -> int | None:
    """Its status is set before its pipes close, so killing one that has crashed does not hide the cause."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        assert child.stdin
        child.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in the driver
        return child.wait(timeout=30)
    return None


def _death(status: int | None) -> Ending:
    if status is None:
        return _GONE
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        return Ending("killed", "was killed, as happens when RAM runs out")
    return Ending("crashed", f"crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})")


def _be_child(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        pickled = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent has gone already
        return
    _end_with_parent()  # before the task's imports start any thread
    with open(descriptor, "w", buffering=1, closefd=False) as reports:

        def send(**report: object) -> None:
            reports.write(f"{json.dumps(report)}\n")

        try:
            function, arguments = pickle.loads(pickled)
            pkgutil.resolve_name(function)(send, *arguments)
            send(ended="")
        except Exception as error:
            traceback.print_exc()
            send(ended=type(error).__name__, message=" ".join(str(error).split())[:400])
        time.sleep(60)  # the parent ends the whole group


def _end_with_parent() -> None:
    """Standard input closes when the parent dies. A second process waits for that, as this one may hang."""
    if os.fork() == 0:
        os.closerange(1, 1 << 16)
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _be_child(int(sys.argv[1]))
