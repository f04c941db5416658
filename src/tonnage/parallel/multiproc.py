"""Starts the workers as child processes. Run as a module, this is the child."""

import contextlib
import functools
import pickle
import socket
import subprocess
import sys

from tonnage.core.children import start_child, stop_child
from tonnage.core.errors import TonnageError
from tonnage.parallel.worker import Worker, WorkerSetup
from tonnage.parallel.worker_monitor import WorkerHandle


def start_children(setup: WorkerSetup) -> list[WorkerHandle]:
    """Each reads its setup from a pipe."""
    threads = setup.plan.stages[0].threads if setup.options.kernels_use_torch else 1  # torch's own
    environment = {"OMP_NUM_THREADS": str(threads)}
    workers: list[WorkerHandle] = []
    pipes = []
    for rank in range(setup.plan.parallel.ranks):
        try:
            process, ours = start_child(__name__, str(rank), stdin=subprocess.PIPE, environment=environment)
        except OSError as error:
            for worker in workers:
                worker.stop()
            raise TonnageError(f"cannot start the process of rank {rank}: {error.strerror}") from None
        stop = functools.partial(stop_child, process)
        workers.append(WorkerHandle(ours, "localhost", f"process {process.pid}", stop))
        pipes.append(process.stdin)
    for pipe in filter(None, pipes):
        with contextlib.suppress(BrokenPipeError), pipe:  # the monitor will say how it ended
            pickle.dump(setup, pipe)
    return workers


def _be_child(rank: int, descriptor: int) -> None:
    try:
        setup: WorkerSetup = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the engine has gone already
        return
    Worker(socket.socket(fileno=descriptor), rank, "127.0.0.1", None if setup.plan.on_cpu else rank).serve(setup)


if __name__ == "__main__":
    _be_child(*map(int, sys.argv[1:]))
