"""When a draft model pays. The scheduler and the proposer are real; both models and the clock are pretended."""

import math
import random
from dataclasses import dataclass

import pytest

from tests.scheduler.simulation import Simulation, text
from tonnage.core.sequences import BROKEN_RANK, TokenLogprobs
from tonnage.engine.loop.draft_proposer import DraftModelProposer
from tonnage.engine.loop.step_times import StepTimes
from tonnage.scheduler.draft_model import DraftScheduler
from tonnage.scheduler.limits import Limits


@dataclass
class Race:
    """A step of the served model takes a second, and `token_seconds` for each further token."""

    hit_rate: object  # of the draft model, as a function of the position
    draft_seconds: float = 0.08
    token_seconds: float = 0.05
    draft_pages: int = 200
    rank: int = 1
    now: float = 0.0
    draft_tokens: int = 0

    def speed_up(self, *requests):
        """Over plain decoding. A request is its prompt and its number of new tokens."""
        self.scheduler = DraftScheduler(Limits([None], self.draft_pages, 0, 0, 512, 7), 4096, 10**6, 7)
        proposer = DraftModelProposer(self.scheduler, self._run_draft, 10**6, lambda: self.now)
        return self._seconds(requests, None) / self._seconds(requests, proposer)

    def _seconds(self, requests, proposer):
        simulation = Simulation(400, model=lambda position, _: position, proposer=proposer, chunk_tokens=4096)
        seqs, self.now = [simulation.add(*request) for request in requests], 0.0
        simulation.step()  # the prefill
        while simulation.live:
            step = simulation.step()
            seconds = 1 + self.token_seconds * (sum(entry.num_tokens for entry in step.seqs) - 1)
            self.now += seconds
            if proposer:
                proposer.record_step(step, seconds)
                for seq in set(seqs) - set(simulation.live):
                    proposer.release(seq)
        assert not self.scheduler.pool.device.held
        return self.now

    def _run_draft(self, step):
        tokens = sum(entry.num_tokens for entry in step.seqs)
        self.now += self.draft_seconds * (1 + 0.1 * (tokens - 1))
        self.draft_tokens += tokens
        ends = [start + count for seq, start, count in step.seqs if start + count == len(seq.tokens)]
        hits = [random.Random(end).random() < self.hit_rate(end) for end in ends]
        return [TokenLogprobs(end * hit, math.log(0.7), self.rank, [], []) for end, hit in zip(ends, hits, strict=True)]


def test_good_drafts_pay_for_one_sequence_and_for_a_batch():
    assert Race(lambda _: 0.85).speed_up((text(40), 500)) > 2.1
    assert Race(lambda _: 0.85).speed_up(*[(text(40, topic), 200) for topic in range(4)]) > 1.5


@pytest.mark.parametrize(
    "race",
    [
        Race(lambda _: 0.0),
        Race(lambda _: 0.8, draft_seconds=1.0),
        Race(lambda _: 0.6, token_seconds=0.9),
        Race(lambda _: 1.0, rank=BROKEN_RANK),
    ],
    ids=["wrong drafts", "a slow draft model", "dear verification", "NaN"],
)
def test_drafts_that_do_not_pay_cost_little(race):
    assert 0.97 < race.speed_up((text(40), 600)) < 1.01


def test_drafts_come_back_when_the_text_gets_easy():
    assert Race(lambda position: position > 300).speed_up((text(40), 900)) > 1.6


def test_a_long_prompt_is_not_computed_again_for_a_short_reply():
    short, long = Race(lambda _: 0.85), Race(lambda _: 0.85)
    assert short.speed_up((text(3000), 20)) > 0.95 and short.draft_tokens < 100
    assert long.speed_up((text(3000), 300)) > 1.5


def test_sequences_that_outgrow_the_draft_models_pool_do_not_take_it_from_each_other():
    race = Race(lambda _: 0.85, draft_pages=20)
    assert race.speed_up(*[(text(250, topic), 300) for topic in range(3)]) > 1.1
    assert race.draft_tokens < 4000


def test_step_times_follow_a_line_and_shrug_off_a_stall():
    times = StepTimes()
    for index in range(100):
        times.record(1 + index % 6, 2 + 0.5 * (index % 6))
    assert times.seconds(9) == pytest.approx(6, rel=0.05)
    times.record(3, 1000)
    assert times.seconds(3) < 3.5


def test_the_draft_model_sees_the_start_and_the_end_of_a_long_sequence():
    seq = Simulation(40).add(text(200), 500)
    scheduler, restarts = DraftScheduler(Limits([None], 8, 0, 0, 512, 7), 256, 10**6, 7), 0
    seq.tables = [None]  # as if it were running
    for token in text(700)[200:-2]:
        seq.tokens.append(token)
        assert scheduler.follow(seq)
        restarts += scheduler.lag(seq) > 1
        step = scheduler.schedule_catch_up([seq], 512)
        scheduler.commit_catch_up(step)
        seen = step.seqs[0].seq.tokens
        assert 100 < len(seen) <= 256 - min(7, 700 - len(seq.tokens))
        assert seen == seq.tokens[:16] + seq.tokens[16 - len(seen) :]
    assert restarts == 5
