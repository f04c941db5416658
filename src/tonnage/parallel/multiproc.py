"""Starts the workers as child processes. Run as a module, this is the child."""

import contextlib
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys

from tonnage.core.errors import TonnageError
from tonnage.parallel.worker import Worker, WorkerSetup
from tonnage.parallel.worker_monitor import WorkerHandle


def start_children(setup: WorkerSetup) -> list[WorkerHandle]:
    """Each reads its setup from a pipe. Its own process group keeps a terminal's Ctrl-C for the engine to handle."""
    threads = setup.plan.stages[0].threads if setup.options.kernels_use_torch else 1  # torch's own
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(threads)}
    workers: list[WorkerHandle] = []
    pipes = []
    for rank in range(setup.plan.parallel.ranks):
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", __name__, str(rank), str(theirs.fileno())]
        with theirs:
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, pass_fds=[theirs.fileno()], process_group=0
                )
            except OSError as error:
                for worker in workers:
                    worker.stop()
                raise TonnageError(f"cannot start the process of rank {rank}: {error.strerror}") from None
        workers.append(WorkerHandle(ours, "localhost", f"process {process.pid}", functools.partial(_stop, process)))
        pipes.append(process.stdin)
    for pipe in filter(None, pipes):
        with contextlib.suppress(BrokenPipeError), pipe:  # the monitor will say how it ended
            pickle.dump(setup, pipe)
    return workers


def _stop(process: subprocess.Popen[bytes]) -> str:
    process.kill()
    try:
        status = process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        return "is stuck in the kernel, on a disk or a driver"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL; if the system ran out of memory, lower --memory-limit"
    return f"ended on signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


def _be_child(rank: int, descriptor: int) -> None:
    try:
        setup: WorkerSetup = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the engine has gone already
        return
    Worker(socket.socket(fileno=descriptor), rank, "127.0.0.1", rank if setup.plan.step.on_gpu else None).serve(setup)


if __name__ == "__main__":
    _be_child(*map(int, sys.argv[1:]))
