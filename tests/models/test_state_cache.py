"""A recurrent state that comes from a snapshot, or is wound back, gives the logprobs of transformers."""

import random
from dataclasses import dataclass, field

import pytest

from tests.support.model_runs import TOLERANCE, layout, prepare
from tests.support.thread_ranks import ThreadRanks
from tests.support.tiny_models import VOCABULARY
from tonnage.core.options import Speculation
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.core import EngineCore
from tonnage.planner.candidate import min_pool_pages

pytestmark = pytest.mark.slow

# With three stages, MiniMax's first two have no KV, and its last has no state.
SETUPS = {
    "minimax": ("minimax", {}),
    "delta net": ("qwen3_5", {}),
    "mamba": ("nemotron_h", {}),
    "short convolution": ("lfm2_moe", {}),
    "one step ahead": ("qwen3_5", {"async_scheduling": True}),
    "minimax on 2 x 3 ranks": ("minimax", layout(2, 3)),
    "delta net on 2 x 2 ranks": ("qwen3_5", layout(2, 2)),
}


@dataclass
class Turn:
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0


class Engine:
    """An engine core that checks every new token against the reference."""

    def __init__(self, model, core):
        self._model, self.core = model, core
        self.computed_tokens = 0

    def run(self, *prompts, max_tokens=8, **sampling):
        inputs = [SequenceInput(prompt, max_tokens, Sampling(logprobs=0, **sampling)) for prompt in prompts]
        turns = {each.seq_id: Turn(list(each.prompt)) for each in inputs}
        for each in inputs:
            self.core.add(each)
        while self.core.has_work():
            for output in self.core.step():
                assert output.error is None
                turns[output.seq_id].cached_tokens = output.cached_tokens
                if output.logprobs:
                    turns[output.seq_id].tokens.append(output.token)
                    turns[output.seq_id].logprobs.append(output.logprobs.logprob)
            self.computed_tokens += self.core.stats().last_step_tokens
        for prompt, turn in zip(prompts, turns.values(), strict=True):
            rows = self._model.logprobs(turn.tokens[:-1], len(prompt))[-max_tokens:].tolist()
            expected = [row[token] for row, token in zip(rows, turn.tokens[len(prompt) :], strict=True)]
            assert turn.logprobs == pytest.approx(expected, abs=TOLERANCE)
        return list(turns.values())


@pytest.fixture(params=SETUPS)
def start(request, tiny, monkeypatch, tmp_path):
    """Starts an engine. With `spare_pages`, it has the smallest pool and that many more, and a tier on disk."""
    name, setup = SETUPS[request.param]
    model, cores = tiny(name), []
    if "tensor_parallel_size" in setup:
        monkeypatch.setattr("tonnage.engine.loop.core.start_ranks", ThreadRanks)

    def start(spare_pages=None, **options):
        if spare_pages:
            plan = prepare(model.folder, **setup)[2]
            pages = min_pool_pages(plan.cache) + spare_pages(plan.cache.state_pages)
            pool_bytes = pages * max(stage.cache.page_bytes for stage in plan.stages)
            options |= {"kv_cache_memory_bytes": pool_bytes, "kv_disk_bytes": 64 * MIB, "kv_disk_dir": str(tmp_path)}
        cores.append(EngineCore(*prepare(model.folder, **setup, **options)))
        return Engine(model, cores[-1])

    yield start
    for core in cores:
        core.close()


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def test_next_turns_and_copies_start_from_snapshots(start):
    engine = start()
    first, copy = engine.run(text(150), text(150), max_tokens=50)
    rewritten, continued = engine.run(text(145) + text(20, seed=1), first.tokens + text(20, seed=2))
    assert (copy.cached_tokens, rewritten.cached_tokens, continued.cached_tokens) == (96, 96, 192)


@pytest.mark.parametrize("length", [150, 330])  # the second is spilled
def test_a_snapshot_comes_back_from_the_disk(start, length):
    engine = start(spare_pages=lambda state_pages: 0)
    engine.run(text(length))
    engine.run(text(245, seed=1))
    [again] = engine.run(text(length) + text(10, seed=2))
    assert again.cached_tokens > length - 80 and engine.core.stats().spill_read_bytes_total > 0


def test_a_preempted_request_goes_on_from_a_snapshot(start):
    engine = start(spare_pages=lambda state_pages: state_pages + 3)
    engine.run(text(155), text(150, seed=1), max_tokens=45)
    stats = engine.core.stats()
    assert stats.preemptions_total == 1 and stats.spill_read_bytes_total > 0
    assert engine.computed_tokens < 199 + 194 + 96


def test_rejected_drafts_are_taken_back(start):
    engine = start(speculation=Speculation(4, 2, 1))
    engine.run([1, 2] * 10, max_tokens=60, allowed_token_ids=[1, 2], logit_bias={1: 99.0}, temperature=50.0)
    drafted = engine.core.stats().drafted
    assert 0 < drafted.accepted_tokens < drafted.tokens
