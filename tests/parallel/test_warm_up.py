"""Every exchange runs before the plan is allocated."""

import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.support.model_runs import generate, layout, prepare
from tests.support.processes import children
from tests.support.thread_ranks import ThreadRanks, _Links
from tonnage.kernels.cuda import device
from tonnage.layers.peers import Peers
from tonnage.parallel import worker
from tonnage.parallel.measure import measure_ranks
from tonnage.parallel.warm_up import largest_exchange_bytes, run_every_exchange
from tonnage.parallel.worker import Worker, WorkerSetup


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 3), (2, 2)])
def test_no_step_makes_an_exchange_that_the_warm_up_has_not(llama, monkeypatch, tensor, pipeline):
    made = set()

    def recorded(name):
        method = getattr(_Links, name)

        def record(links, x, *rank):
            """An exchange inside a collective is the stand-in's own."""
            is_inside = getattr(links, "is_busy", False)
            if not is_inside:
                made.add((name, links._rank, *rank, (torch.as_tensor(x).nbytes).bit_length()))
            links.is_busy = True
            method(links, x, *rank)
            links.is_busy = is_inside

        return record

    for name in ("all_reduce", "broadcast", "send", "receive"):
        monkeypatch.setattr(_Links, name, recorded(name))
    monkeypatch.setattr("tonnage.engine.loop.core.start_ranks", ThreadRanks)
    settings = layout(tensor, pipeline) | {"async_scheduling": True}
    generate(llama.folder, **settings)
    in_steps = made.copy()
    made.clear()

    _, spec, plan, _ = prepare(llama.folder, **settings)
    ranks = range(plan.parallel.ranks)
    mailboxes = {(a, b): queue.SimpleQueue() for a in ranks for b in ranks}

    def warm_up(rank):
        buffer = torch.zeros(largest_exchange_bytes(spec, plan) // 4)
        run_every_exchange(Peers(rank, tensor, _Links(rank, tensor, mailboxes)), plan.parallel, buffer)

    with ThreadPoolExecutor(len(ranks)) as threads:
        list(threads.map(warm_up, ranks))
    assert in_steps and in_steps <= made and all(mailbox.empty() for mailbox in mailboxes.values())


def test_a_rank_measures_its_own_gpu_before_and_after_the_exchanges(monkeypatch):
    free = {0: 7000, 1: 9000}

    def take(size_bytes, gpu=1):
        free[gpu] -= size_bytes
        return free[gpu]

    monkeypatch.setattr(worker, "detect_gpus", lambda _: [SimpleNamespace(free_bytes=size) for size in free.values()])
    monkeypatch.setattr(device, "free_bytes_beside_context", lambda gpu: take(400, gpu))
    monkeypatch.setattr(device, "free_device_bytes", lambda: take(0))
    rank = SimpleNamespace(_gpu=1, _join=lambda _: take(1600))
    assert Worker._measure(rank, SimpleNamespace(options=None)) == (9000, 400, 1600)


@pytest.mark.slow
def test_trial_ranks_need_no_weights_and_are_gone_when_they_have_answered(llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama.folder / "config.json").read_bytes())
    before = children()
    assert measure_ranks(WorkerSetup(*prepare(tmp_path, **layout(2, 1)), only_measures=True)) == [(0, 0, 0)] * 2
    assert children() == before
