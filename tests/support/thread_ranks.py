"""A plan's ranks as threads of this process. They start at once, and a trade that does not match fails the test."""

import queue
from concurrent.futures import ThreadPoolExecutor

import torch

from tonnage.layers.peers import Peers
from tonnage.runner.batch import StepOutput
from tonnage.runner.runner import Runner, Usage, open_weights

_PATIENCE_SECONDS = 60


class _Links:
    def __init__(self, rank, tensor, mailboxes):
        self._rank, self._mailboxes = rank, mailboxes
        self._stage = range(rank - rank % tensor, rank - rank % tensor + tensor)

    def all_reduce(self, x):
        for rank in self._stage:
            self.send(x, rank)
        torch.as_tensor(x)[:] = sum(self._take(x, rank) for rank in self._stage)

    def broadcast(self, x):
        for rank in self._stage if self._rank == self._stage[0] else ():
            self.send(x, rank)
        self.receive(x, self._stage[0])

    def send(self, x, rank):
        assert torch.as_tensor(x).is_contiguous()
        self._mailboxes[self._rank, rank].put(torch.as_tensor(x).clone())

    def receive(self, x, rank):
        torch.as_tensor(x)[:] = self._take(x, rank)

    def _take(self, like, rank):
        sent = self._mailboxes[rank, self._rank].get(timeout=_PATIENCE_SECONDS)
        assert sent.shape == like.shape and torch.as_tensor(like).is_contiguous()
        return sent


class ThreadRanks:
    """In place of `start_ranks`."""

    failure = None

    def __init__(self, files, spec, plan, options):
        ranks, tensor = range(plan.parallel.ranks), plan.parallel.tensor
        self._mailboxes = {(a, b): queue.SimpleQueue() for a in ranks for b in ranks}
        self._threads = [ThreadPoolExecutor(1) for _ in ranks]
        self.runners, self._sampler = [], len(ranks) - tensor
        for rank in ranks:
            source, peers = (
                open_weights(files, spec, options),
                Peers(rank, tensor, _Links(rank, tensor, self._mailboxes)),
            )
            self.runners.append(Runner(source, spec, plan.stages[rank // tensor], options, lambda _: None, peers))

    def launch(self, batch):
        batch = batch._replace(sample_requests=[*batch.sample_requests])
        launches = [  # as between processes, only the first stage gets the images
            thread.submit(runner.launch, batch._replace(images=[]) if runner._plan.layers.start else batch)
            for thread, runner in zip(self._threads, self.runners, strict=True)
        ]

        return lambda: StepOutput.joined([launch.result()() for launch in launches], self._sampler)

    def usage(self):
        return Usage(*map(sum, zip(*(runner.usage() for runner in self.runners), strict=True)))

    def close(self):
        for thread, runner in zip(self._threads, self.runners, strict=True):
            thread.shutdown()
            runner.close()
        assert all(mailbox.empty() for mailbox in self._mailboxes.values())
