"""The proposer that runs a draft model, for as many tokens as are likely to repay their time.

It times the steps of both models, and scores every guess against the token that then comes. So the same rule serves a
CPU, a GPU, streamed weights and a mixture of experts, where verifying one more token costs very different amounts.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tonnage.core.sequences import BROKEN_RANK, TokenLogprobs
from tonnage.engine.loop.step_times import StepTimes
from tonnage.scheduler.draft_model import DraftScheduler
from tonnage.scheduler.drafts import Draft
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import Step

_MAX_STEP_TOKENS = 32  # of a step with drafts: as many as the largest CUDA graph for one has
# Guesses are graded by the probability that the draft model gives them, and each grade has a hit rate of its own.
_GRADE_BOUNDS, _FIRST_HIT_RATES = (0.3, 0.6, 0.9), (0.3, 0.55, 0.8, 0.95)
_FIRST_HIT_RATE = 0.7
# How fast the rates forget: a sequence's own, and those of all sequences, which a new one starts from.
_OWN_WEIGHT, _SHARED_WEIGHT = 0.08, 0.02
_MIN_SPEED_UP = 1.03  # below it, the estimates cannot tell a gain from a loss
_PROBE_SHARE = 0.015  # of the time goes to guesses for sequences whose drafts do not pay, to notice when they would
_FIRST_CHUNK_TOKENS = 16
_HORIZON_TOKENS = 256  # a draft model's prefill must repay itself within so many tokens; most replies stop early


class _Guess(NamedTuple):
    """A token from the draft model, and the grade of its probability."""

    token: int  # -1 if it is not one that the served model can take
    grade: int


@dataclass(slots=True)
class _HitRates:
    """How often a guess has lately been right, given that those before it were."""

    overall: float = _FIRST_HIT_RATE
    by_grade: list[float] = field(default_factory=lambda: list(_FIRST_HIT_RATES))

    def record(self, grade: int, hit: bool, weight: float) -> None:
        self.overall += weight * (hit - self.overall)
        self.by_grade[grade] += weight * (hit - self.by_grade[grade])


@dataclass(slots=True)
class _Record:
    """One sequence's hit rates, and its latest guesses."""

    rates: _HitRates
    position: int = 0  # of the first guess
    guesses: list[_Guess] = field(default_factory=list)
    num_drafts: int = 0  # of the guesses, those that are worth verifying
    chance: float = 1.0  # that all the guesses are right


class DraftModelProposer:
    """A small model's greedy tokens as drafts. It drafts for all the sequences of a step in one batch."""

    def __init__(
        self,
        scheduler: DraftScheduler,
        run: Callable[[Step], list[TokenLogprobs]],
        vocab_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`run` computes a step of the draft model. `vocab_size` is the served model's."""
        self._scheduler, self._run, self._vocab_size, self._clock = scheduler, run, vocab_size, clock
        self._draft_times, self._resident_times, self._spilled_times = StepTimes(), StepTimes(), StepTimes()
        self._shared_rates = _HitRates()
        self._records: dict[Sequence, _Record] = {}
        self._probe_seconds = 0.0  # saved up for the next probe

    def propose(self, seqs: Iterable[Sequence]) -> dict[Sequence, Draft]:
        seqs = list(seqs)
        grown = [seq for seq in seqs if self._score(seq)]
        self._draft([seq for seq in grown if not seq.spilled], self._resident_times)
        for seq in grown:
            if seq.spilled:  # it has steps of its own
                self._draft([seq], self._spilled_times)
        drafts = {}
        for seq in seqs:
            record = self._records[seq]
            if record.num_drafts:
                drafts[seq] = Draft([guess.token for guess in record.guesses[: record.num_drafts]], None)
        return drafts

    def record_step(self, step: Step, seconds: float) -> None:
        tokens = sum(entry.num_tokens for entry in step.seqs)
        if tokens <= _MAX_STEP_TOKENS:
            (self._spilled_times if step.spilled else self._resident_times).record(tokens, seconds)

    def release(self, seq: Sequence) -> None:
        self._records.pop(seq, None)
        self._scheduler.release(seq)

    def _score(self, seq: Sequence) -> bool:
        """Compare its guesses, verified or not, with its new tokens. Returns whether it has any new ones."""
        if seq not in self._records:
            self._records[seq] = _Record(_HitRates(self._shared_rates.overall, list(self._shared_rates.by_grade)))
        record = self._records[seq]
        if record.position == len(seq.tokens):
            return False
        for guess, token in zip(record.guesses, seq.tokens[record.position :], strict=False):
            record.rates.record(guess.grade, guess.token == token, _OWN_WEIGHT)
            self._shared_rates.record(guess.grade, guess.token == token, _SHARED_WEIGHT)
            if guess.token != token:
                break
        self._records[seq] = _Record(record.rates, len(seq.tokens))
        return True

    def _draft(self, batch: list[Sequence], times: StepTimes) -> None:
        """For the sequences of one step of the served model, whose steps take `times`."""
        if not times.count:
            return
        seqs = [seq for seq in batch if self._max_drafts(seq) > 0 and self._scheduler.follow(seq)]
        if not seqs:
            return
        speed = self._best_speed(seqs, len(batch), times)
        # In the time that verifying a draft takes, so many tokens would come anyway: it must be likelier than that.
        min_chance = speed * times.token_seconds
        chosen = self._choose(seqs, len(batch), speed, times)
        if not chosen:
            return
        max_depth = (_MAX_STEP_TOKENS - len(batch)) // len(chosen)

        # Its first steps grow from a small one, as they are what shows whether a long prefill would pay.
        step = self._scheduler.schedule_catch_up(chosen, _FIRST_CHUNK_TOKENS * (1 + self._draft_times.count) ** 2)
        results = self._timed_run(step)
        self._scheduler.commit_catch_up(step)
        drafting = caught_up = [seq for seq in chosen if not self._scheduler.lag(seq)]
        while drafting:
            gains = {}
            for seq, result in zip(drafting, results, strict=True):
                record = self._records[seq]
                self._add_guess(record, result, min_chance)
                gain = record.chance * record.rates.overall - min_chance
                if gain > 0 and record.num_drafts < min(max_depth, self._max_drafts(seq)):
                    gains[seq] = gain
            if not gains or sum(gains.values()) <= speed * self._draft_times.seconds(len(gains)):
                break
            drafting = list(gains)
            latest = {seq: self._records[seq].guesses[-1].token for seq in drafting}
            results = self._timed_run(self._scheduler.schedule_drafts(latest))
        for seq in caught_up:
            self._scheduler.take_back_drafts(seq)

    def _max_drafts(self, seq: Sequence) -> int:
        return min(self._scheduler.max_drafts, seq.max_length - len(seq.tokens) - 1)

    def _best_speed(self, seqs: list[Sequence], batch_size: int, times: StepTimes) -> float:
        """The tokens a second that the batch can expect, with the best number of drafts for these; maybe none."""
        tokens, seconds = float(batch_size), times.seconds(batch_size)
        for depth in range(1, self._scheduler.max_drafts + 1):
            speed = tokens / seconds
            chances = [self._records[seq].rates.overall ** depth for seq in seqs]
            chances = [chance for chance in chances if chance > speed * times.token_seconds]
            more_seconds = len(chances) * times.token_seconds + self._draft_times.seconds(len(chances))
            more_seconds += sum(chances) * self._draft_times.token_seconds  # it computes accepted tokens again
            if sum(chances) <= speed * more_seconds:
                break
            tokens, seconds = tokens + sum(chances), seconds + more_seconds
        return tokens / seconds

    def _choose(self, seqs: list[Sequence], batch_size: int, speed: float, times: StepTimes) -> list[Sequence]:
        """The sequences to run the draft model for, those with the least lag first."""
        lag, step_seconds = self._scheduler.lag, times.seconds(batch_size)
        speed_up = speed * step_seconds / batch_size
        chosen, unpaid = [], []
        for seq in seqs:
            saved_seconds = min(seq.max_length - len(seq.tokens), _HORIZON_TOKENS) * step_seconds * (1 - 1 / speed_up)
            if speed_up < _MIN_SPEED_UP or self._records[seq].rates.overall <= speed * times.token_seconds:
                unpaid.append(seq)
            elif lag(seq) * self._draft_times.token_seconds < saved_seconds:
                chosen.append(seq)
        if unpaid:
            self._probe_seconds += _PROBE_SHARE * step_seconds
            probed = max(unpaid, key=lag)
            if (cost := self._draft_times.seconds(lag(probed))) <= self._probe_seconds:
                self._probe_seconds -= cost
                chosen.append(probed)
        return sorted(chosen, key=lag)

    def _add_guess(self, record: _Record, result: TokenLogprobs, min_chance: float) -> None:
        if result.rank == BROKEN_RANK or result.token >= self._vocab_size:
            record.guesses.append(_Guess(-1, 0))
            record.chance = 0
            return
        grade = bisect_right(_GRADE_BOUNDS, math.exp(result.logprob))
        record.guesses.append(_Guess(result.token, grade))
        record.chance *= record.rates.by_grade[grade]
        if record.chance > min_chance:
            record.num_drafts += 1

    def _timed_run(self, step: Step) -> list[TokenLogprobs]:
        started = self._clock()
        results = self._run(step)
        self._draft_times.record(sum(entry.num_tokens for entry in step.seqs), self._clock() - started)
        return results
