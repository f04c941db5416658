"""A worker: one rank in a process of its own. It runs the executor's steps, and exits when the engine hangs up."""

import functools
import os
import queue
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from tonnage.core.errors import TonnageError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.process import resident_bytes
from tonnage.kernels.interface import SampleRequest
from tonnage.layers.peers import Peers
from tonnage.parallel.agreement import agree_as_rank
from tonnage.parallel.channel import Channel, encode, listen_at
from tonnage.parallel.draft import check_draft, load_draft
from tonnage.parallel.warm_up import largest_exchange_bytes, run_every_exchange
from tonnage.planner.hardware.detect import detect_gpus
from tonnage.planner.plan import Plan
from tonnage.runner.batch import Batch, StepOutput
from tonnage.runner.runner import Runner, Usage, open_weights
from tonnage.selftest.startup import Outcome, check_rank, settings_here
from tonnage.spec.model import ModelSpec

HEARTBEAT_SECONDS = 0.25
# A rank whose peer has died fails too. It waits this long to say so, for the engine to name the peer.
_DEFERENCE_SECONDS = 1


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker needs to load its shard: the model's files, its spec and the plan."""

    files: ModelFiles
    spec: ModelSpec  # of the whole model
    plan: Plan
    options: Options
    only_measures: bool = False  # it answers with its `RankMemory`, and loads nothing
    variables: dict[str, str] = field(default_factory=settings_here)  # the engine's, which hold for every rank


class RankMemory(NamedTuple):
    """What a rank measured on its GPU, in bytes: what was free before it, and what it then took for each purpose."""

    free_bytes: int
    context_bytes: int
    nccl_bytes: int


class Worker:
    """One rank's process: a `Runner`, a loop over the executor's messages, and a heartbeat."""

    def __init__(self, connection: socket.socket, rank: int, host: str, gpu: int | None) -> None:
        """The other ranks reach it at `host`. `gpu` counts among the visible ones."""
        self._channel, self._rank, self._host, self._gpu = Channel(connection), rank, host, gpu
        self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._loaded_bytes = 0

    def serve(self, setup: WorkerSetup) -> NoReturn:
        os.environ.update(setup.variables)
        work_clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._heartbeat, args=(work_clock, os.getppid()), daemon=True).start()
        try:
            if setup.only_measures:
                self._channel.send(encode("measured", self._measure(setup)))
            else:
                self._run_steps(self._start(setup))
        except TonnageError as error:
            self._channel.send(encode("failed", [error.exit_status, str(error)]))
        except Exception as error:
            time.sleep(_DEFERENCE_SECONDS)
            traceback.print_exc()
            self._channel.send(encode("failed", [1, f"{type(error).__name__}: {error}".splitlines()[0]]))
        while True:  # leaving now would make its peers fail as well
            self._inbox.get()

    def _start(self, setup: WorkerSetup) -> Runner:
        source = open_weights(setup.files, setup.spec, setup.options)  # on another machine, perhaps a long download
        self_test = functools.partial(check_rank, setup.spec, setup.plan, self._rank, self._gpu or 0)
        drafting = setup.spec if self._rank == 0 else replace(setup.spec, draft=None)
        draft_outcome = check_draft(drafting, setup.plan, self._gpu or 0)
        choice = agree_as_rank(self_test, functools.partial(self._ask, draft_outcome.warnings))
        peers = self._join(setup)
        stage = setup.plan.stages[self._rank // peers.tp_size]
        draft = load_draft(drafting, setup.plan, setup.options, self._advance, draft_outcome.choice)
        runner = Runner(source, setup.spec, stage, setup.options, self._advance, peers, choice, draft)
        self._channel.send(encode("ready", [runner.kernels, _usage(runner)]))
        return runner

    def _ask(self, draft_warnings: list[str], outcome: Outcome) -> Any:
        self._channel.send(encode("kernels", outcome._replace(warnings=outcome.warnings + draft_warnings)))
        return self._inbox.get()[1]

    def _measure(self, setup: WorkerSetup) -> RankMemory:
        """No rank joins the others until all have measured their contexts."""
        if self._gpu is None:
            self._join(setup)
            return RankMemory(0, 0, 0)
        from tonnage.kernels.cuda.device import free_bytes_beside_context, free_device_bytes

        before = detect_gpus(setup.options)
        beside_context = free_bytes_beside_context(self._gpu) or 0
        free_bytes = before[self._gpu].free_bytes if self._gpu < len(before) else beside_context
        self._join(setup)
        return RankMemory(free_bytes, free_bytes - beside_context, beside_context - free_device_bytes())

    def _join(self, setup: WorkerSetup) -> Peers:
        from tonnage.parallel.communicator import (  # takes seconds, so the heartbeat starts first
            TorchCommunicator,
            rendezvous,
        )

        listener = listen_at(self._host) if self._rank == 0 else None
        self._channel.send(encode("address", listener and listener.getsockname()[:2]))
        _, (host, port) = self._inbox.get()  # the first rank's, which the engine passes on to all
        parallel = setup.plan.parallel
        communicator = TorchCommunicator(rendezvous(host, port, listener), self._rank, parallel, self._host, self._gpu)
        peers = Peers(self._rank, parallel.tensor, communicator)
        size_bytes = largest_exchange_bytes(setup.spec, setup.plan)
        communicator.on_scratch(size_bytes, lambda buffer: run_every_exchange(peers, parallel, buffer))
        return peers

    def _run_steps(self, runner: Runner) -> NoReturn:
        unread: deque[Callable[[], StepOutput]] = deque()
        while True:
            kind, content = self._inbox.get()
            if kind == "launch":
                unread.append(runner.launch(Batch.from_lists(content)))
            elif kind == "sample":
                runner.sample(map(SampleRequest._make, content))
            elif kind == "draft":
                self._channel.send(encode("drafted", runner.run_draft(Batch.from_lists(content))))
            else:  # "read"
                self._channel.send(encode("output", [unread.popleft()(), _usage(runner)]))

    def _advance(self, size_bytes: int) -> None:
        self._loaded_bytes += size_bytes

    def _listen(self) -> None:
        while message := self._channel.receive():
            self._inbox.put(message)
        os._exit(0)

    def _heartbeat(self, work_clock: int, parent: int) -> None:
        while os.getppid() == parent:  # a fork of the engine may hold the socket open after its death
            self._channel.send(encode("heartbeat", [time.clock_gettime_ns(work_clock), self._loaded_bytes]))
            time.sleep(HEARTBEAT_SECONDS)
        os._exit(0)


def _usage(runner: Runner) -> Usage:
    resident = resident_bytes()
    return runner.usage()._replace(host=resident.now, peak_host=resident.peak)
