"""The distributed executor: the engine's side of the ranks that run in other processes."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tonnage.core.process import finalize_in_this_process
from tonnage.core.sequences import TokenLogprobs
from tonnage.kernels.interface import SampleRequest
from tonnage.parallel.agreement import agree_as_engine
from tonnage.parallel.channel import Message, encode
from tonnage.parallel.worker_monitor import WorkerHandle, WorkerMonitor
from tonnage.planner.plan import Parallel
from tonnage.runner.batch import Batch, StepOutput
from tonnage.runner.runner import Usage

_READ = encode("read")


class DistributedExecutor:
    """Sends each batch to all the workers and merges their outputs. The engine drives it as it would one `Runner`."""

    def __init__(
        self, workers: Sequence[WorkerHandle], parallel: Parallel, timeout_seconds: int, advance: Callable[[int], None]
    ) -> None:
        """Returns once all have loaded their weights."""
        self._ranks, self._machines = range(parallel.ranks), [worker.machine for worker in workers]
        self._first_stage, self._pipelined = range(parallel.tensor), parallel.pipeline > 1
        self._sampler = parallel.ranks - parallel.tensor  # the first rank of the last stage
        self._unanswered = 0  # steps whose output the first rank has been asked for, and has yet to be heard on
        self._early_answers: deque[Any] = deque()  # its outputs that came while a draft was awaited
        self._monitor = monitor = WorkerMonitor(workers, timeout_seconds, advance)
        self.close = finalize_in_this_process(self, monitor.stop)
        try:
            agree_as_engine(
                lambda: list(map(monitor.receive, self._ranks)), lambda names: self._broadcast(encode("kernels", names))
            )
            kernels, usages = zip(*introduce(monitor, self._ranks), strict=True)
        except BaseException:
            self.close()
            raise
        monitor.started = True
        self.kernels = f"{kernels[0]}, in each of {parallel.ranks} ranks"
        self._usages = [Usage(*usage) for usage in usages]

    @property
    def failure(self) -> str | None:
        return str(self._monitor.failure) if self._monitor.failure else None

    def launch(self, batch: Batch) -> Callable[[], StepOutput]:
        """Sends a batch to every worker. The outputs must be waited for in order."""

        @functools.cache
        def message(with_images: bool, with_sampling: bool) -> Message:
            """Both can be large, so they go only to the ranks that use them."""
            images = batch.images if with_images else []
            sample_requests = list(batch.sample_requests) if with_sampling and not batch.samples_late else []
            return encode("launch", batch._replace(images=images, sample_requests=sample_requests))

        for rank in self._ranks:
            self._monitor.send(rank, message(rank in self._first_stage and bool(batch.images), rank == self._sampler))
        if self._pipelined:  # the last stage answers before it waits for the next batch to reach it
            self._ask_for_outputs()
        return self._wait

    def run_draft(self, batch: Batch) -> list[TokenLogprobs]:
        """Run a step of the draft model, on the first rank, and wait for its tokens."""
        self._monitor.send(0, encode("draft", batch._replace(sample_requests=list(batch.sample_requests))))
        while self._unanswered:  # a rank answers in order
            self._early_answers.append(self._first_answer())
        return list(map(TokenLogprobs._make, self._monitor.receive(0)))

    def sample(self, requests: Iterable[SampleRequest]) -> None:
        """For the latest batch, if it `samples_late`."""
        for rank in self._ranks:
            self._monitor.send(rank, encode("sample", list(requests) if rank == self._sampler else []))

    def usage(self) -> Usage:
        """Traffic is summed over all ranks, and memory over those of the fullest machine."""
        by_machine = defaultdict(list)
        for machine, usage in zip(self._machines, self._usages, strict=True):
            by_machine[machine].append(usage)
        fullest = max(map(_total, by_machine.values()), key=lambda usage: usage.peak_host)
        return _total(self._usages)._replace(host=fullest.host, peak_host=fullest.peak_host)

    def _wait(self) -> StepOutput:
        if not self._pipelined:  # only now, so that a GPU has been given its next step before its rank waits
            self._ask_for_outputs()
        first = self._early_answers.popleft() if self._early_answers else self._first_answer()
        answers = [first, *map(self._monitor.receive, self._ranks[1:])]
        self._usages = [Usage(*usage) for _, usage in answers]
        return StepOutput.joined([StepOutput.from_lists(output) for output, _ in answers], self._sampler)

    def _ask_for_outputs(self) -> None:
        self._broadcast(_READ)
        self._unanswered += 1

    def _first_answer(self) -> Any:
        self._unanswered -= 1
        return self._monitor.receive(0)

    def _broadcast(self, message: Message) -> None:
        for rank in self._ranks:
            self._monitor.send(rank, message)


def introduce(monitor: WorkerMonitor, ranks: range) -> list[Any]:
    """Tell every rank where the first one listens. Returns what each answers when it has started."""
    first_address, *_ = map(monitor.receive, ranks)  # each answers when it is ready to meet the others
    for rank in ranks:
        monitor.send(rank, encode("address", first_address))
    return [monitor.receive(rank) for rank in ranks]


def _total(usages: Sequence[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))
