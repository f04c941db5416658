"""The scheduler: it opens steps, and commits their results.

A sequence that fits in the pool is resident (`resident.py`), and a longer one is spilled (`spilled.py`).

Several steps can be open. Every rank takes them in order, so a later step may move or reuse any page of an earlier one.
A step's pages are shared only once it is committed, so a sequence can leave at any time: its open steps skip it.
"""

import itertools
from collections.abc import Collection

from tonnage.core.sequences import DraftTotals, SequenceInput, SequenceOutput, TokenLogprobs
from tonnage.scheduler.chunks import prefill_cap
from tonnage.scheduler.drafts import FULL_STEP_TOKENS
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import Page
from tonnage.scheduler.queues import Queues
from tonnage.scheduler.resident import ResidentStepBuilder
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.spilled import SpilledScheduler
from tonnage.scheduler.step import Drafts, ScheduledSeq, Step
from tonnage.scheduler.stop_checker import StopChecker
from tonnage.text.tokenizer.base import Tokenizer


class Scheduler:
    """The owner of every sequence and page. A step is `schedule(drafts)`, a forward pass, and `commit(results)`."""

    def __init__(self, limits: Limits, tokenizer: Tokenizer | None = None) -> None:
        """Only sequences with stop strings need the tokenizer."""
        self.limits = limits
        self.queues = Queues(limits)  # others only read it
        self.drafted = DraftTotals()
        self._tokenizer = tokenizer
        self._spilled_scheduler = SpilledScheduler(self.queues)
        self._arrivals = itertools.count()

    def add(self, seq_input: SequenceInput) -> Sequence:
        arrival = next(self._arrivals)
        # With caching off, a salt of its own lets a sequence find only the pages that it left when it was preempted.
        salt = repr(seq_input.cache_salt if self.limits.prefix_caching else arrival).encode()
        seq = Sequence(seq_input, arrival, salt, StopChecker(seq_input, self._tokenizer))
        self.queues.enqueue(seq)
        return seq

    def finish(self, seq: Sequence, *, cache: bool = True) -> None:
        """Remove a sequence. Without `cache`, the pages that it alone holds leave the prefix cache."""
        self.queues.remove(seq, cache=cache and self.limits.prefix_caching)

    def draft_candidates(self) -> list[Sequence]:
        """The sequences whose drafts the next step could use, so that a proposer spends nothing on the others."""
        queues = self.queues
        candidates, cap = list(queues.spilled), prefill_cap(queues)
        if sum(min(seq.unscheduled, cap) for seq in queues.running) < FULL_STEP_TOKENS * self.limits.stages:
            candidates += queues.running
        return [seq for seq in candidates if seq.is_decoding and seq.unscheduled and not seq.input.sampling.constraint]

    def schedule(self, drafts: Drafts) -> Step | None:
        """Opens a step, unless an open one must end first. Read its sequences' tables before calling anything else."""
        queues = self.queues
        if queues.open and not self._may_run_ahead():
            return None
        if self.limits.short_tokens:
            for seq in filter(queues.has_grown_long, queues.started):
                self.finish(seq)
                queues.enqueue(seq)
        self._spilled_scheduler.admit()
        step = self._next_step(drafts)
        if step:
            queues.open.append(step)
        return step

    def lose_pages(self, pages: Collection[Page]) -> list[Sequence]:
        """These pages hold garbage. Returns the sequences that cannot go on, which the caller must finish.

        A resident sequence computes its lost pages again. A spilled one would only lose them again.
        """
        queues = self.queues
        for page in pages:
            queues.pool.forget(page)
        harmed = [seq for seq in queues.started if queues.caches.rests_on(seq, pages)]
        failed = [seq for seq in harmed if seq.spilled]
        for seq in harmed:
            if not seq.spilled:
                queues.preempt(seq)
        return failed

    def commit(self, results: list[list[TokenLogprobs]], elapsed_ns: int) -> list[SequenceOutput]:
        """Close the oldest step: verify its drafts, append the new tokens, and finish the sequences that stop.

        For each of `step.seqs`, `results` has its scored prompt tokens, and then its sampled ones.
        """
        step = self.queues.open.popleft()
        outputs: list[SequenceOutput] = []
        finished = []
        for entry, own_results in zip(step.seqs, results, strict=True):
            if entry.seq not in step.dropped:
                outputs += self._commit_seq(entry, own_results)
                if outputs[-1].finish_reason or outputs[-1].error:
                    finished.append(entry.seq)
        self._spilled_scheduler.account_time(step, elapsed_ns)
        for seq in finished:
            self.finish(seq)
        return outputs

    def _commit_seq(self, entry: ScheduledSeq, results: list[TokenLogprobs]) -> list[SequenceOutput]:
        seq, start, num_tokens = entry
        end = start + num_tokens
        num_scored = len(results) - seq.num_sampled(end)
        sampled = results[num_scored:]
        if seq.drafts:
            sampled = sampled[: 1 + self._verify_drafts(seq, sampled)]
        self.queues.caches.advance(seq, num_tokens)
        if seq.unreported:
            seq.unreported = seq.unreported[max(0, end - seq.unreported.start) :]

        seq_id, cached_tokens = seq.input.seq_id, seq.cached_tokens or 0
        outputs = []
        if sampled:
            seq.tokens.append(sampled[-1].token)  # the others were drafts, and are there already
            for result in sampled:
                logprobs = None if seq.input.sampling.logprobs is None else result
                output = SequenceOutput(seq_id, cached_tokens, token=result.token, logprobs=logprobs)
                seq.stop_checker.check_token(output)
                outputs.append(output)
                if output.finish_reason:
                    break
        else:
            outputs.append(SequenceOutput(seq_id, cached_tokens))
            seq.stop_checker.check_prefill(outputs[0], seq.computed, all_reported=not seq.unreported)
        if num_scored:
            outputs[0].prompt_logprobs = results[:num_scored]
        return outputs

    def _verify_drafts(self, seq: Sequence, sampled: list[TokenLogprobs]) -> int:
        """Returns how many are accepted."""
        totals, num_drafts = self.drafted, seq.drafts
        accepted = seq.accept_drafts([result.token for result in sampled])
        self.drafted = DraftTotals(totals.drafts + 1, totals.tokens + num_drafts, totals.accepted_tokens + accepted)
        return accepted

    def _may_run_ahead(self) -> bool:
        """Whether one more step may open. With a single stage, it must hold every sequence that is decoding.

        Two half batches would take twice as long as a whole one.
        """
        queues = self.queues
        if len(queues.open) == self.limits.open_steps:
            return False
        return self.limits.stages > 1 or all(queues.is_fed(seq) for seq in queues.running if seq.awaits_token)

    def _next_step(self, drafts: Drafts) -> Step | None:
        queues, spilled = self.queues, self._spilled_scheduler
        step = spilled.build_step(drafts) if queues.spilled and spilled.has_earned_a_turn() else None
        step = step or ResidentStepBuilder(queues).build(drafts)
        if step or queues.running:
            return step
        return spilled.build_step(drafts)
