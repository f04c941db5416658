"""The draft model's scheduler: its own pool of pages and prefix cache, and its own copy of each sequence.

A copy takes in real tokens only when drafts are wanted, so it costs nothing while they are not. Drafts are all taken
back at once, and those that prove right come again as real tokens. So a recurrent state needs only one backup.

Of a sequence that outgrows the draft model's context, the copy holds the start and the end.
"""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import round_up
from tonnage.scheduler.caches.coordinator import CacheCoordinator
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import PagePool
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import ScheduledSeq, Step
from tonnage.scheduler.stop_checker import StopChecker

_HEAD_SHARE = 16  # this part of the context keeps a long sequence's first tokens, which attention leans on


@dataclass(slots=True)
class _Copy:
    """One sequence in the draft model's cache."""

    seq: Sequence
    skipped: int  # tokens of the original that are left out, after its first few
    reserved_pages: int = 0


class DraftScheduler:
    """Builds the draft model's steps, one at a time. Its methods take the served model's sequences."""

    def __init__(self, limits: Limits, context: int, vocab_size: int, max_drafts: int) -> None:
        """All but `max_drafts` are the draft model's."""
        self.max_drafts = min(max_drafts, context // 4, limits.chunk_tokens)
        self.pool = PagePool(limits.device_pages, 0, 0)
        self._limits, self._context, self._vocab_size = limits, context, vocab_size
        self._caches = CacheCoordinator(self.pool, limits)
        self._copies: dict[Sequence, _Copy] = {}

    def follow(self, seq: Sequence) -> bool:
        """Add the sequence's new tokens to its copy. Returns False, and keeps no copy, if the pool has no room."""
        length = min(len(seq.tokens) + self.max_drafts, seq.max_length)
        skipped = round_up(max(0, length - self._context), self._context // 2)  # in large jumps, as each is a prefill
        if seq in self._copies and self._copies[seq].skipped != skipped:
            self.release(seq)
        pages = self._caches.pages_for(length - skipped) + self._limits.state_pages
        if pages > self._room_for(seq):
            self.release(seq)
            return False
        if seq not in self._copies:
            self._copies[seq] = _Copy(self._start_copy(seq, skipped), skipped)
        copy = self._copies[seq]
        copy.reserved_pages = pages
        copy.seq.tokens.extend(self._in_vocabulary(seq.tokens[skipped + len(copy.seq.tokens) :]))
        return True

    def lag(self, seq: Sequence) -> int:
        """The tokens of a followed sequence that the draft model has yet to compute."""
        return self._copies[seq].seq.unscheduled

    def release(self, seq: Sequence) -> None:
        if copy := self._copies.pop(seq, None):
            self._caches.detach(copy.seq, cache=self._limits.prefix_caching)

    def schedule_catch_up(self, seqs: Iterable[Sequence], max_tokens: int) -> Step:
        """A step of real tokens, up to a chunk in all. It samples for each sequence that it leaves with no lag."""
        batch: list[ScheduledSeq] = []
        budget = min(max_tokens, self._limits.chunk_tokens)
        for copy in (self._copies[seq].seq for seq in seqs):
            if budget and len(batch) < self._limits.max_sequences:
                num_tokens = self._caches.cut(copy, copy.computed, min(copy.unscheduled, budget))
                batch.append(ScheduledSeq(copy, copy.computed, num_tokens))
                self._caches.kv.grow(copy, num_tokens)
                budget -= num_tokens
        self._caches.take_snapshots(batch)
        return Step(batch, self.pool.take_moves())

    def commit_catch_up(self, step: Step) -> None:
        for copy, _, num_tokens in step.seqs:
            self._caches.advance(copy, num_tokens)

    def schedule_drafts(self, tokens: Mapping[Sequence, int]) -> Step:
        """A step that gives each of these sequences, which have no lag, one more draft, and samples the next."""
        batch = []
        for seq, token in tokens.items():
            copy = self._copies[seq].seq
            if copy.scheduled == copy.computed:
                self._caches.back_up(copy)
            batch.append(ScheduledSeq(copy, copy.scheduled, 1))
            copy.tokens.append(token)
            self._caches.kv.grow(copy, 1)
        return Step(batch, self.pool.take_moves())

    def take_back_drafts(self, seq: Sequence) -> None:
        copy = self._copies[seq].seq
        copy.drafts = copy.scheduled - copy.computed
        if copy.drafts:
            self._caches.advance(copy, copy.drafts)

    def _room_for(self, seq: Sequence) -> int:
        """The pages that the other sequences leave. Those that have been preempted give theirs up."""
        for other in [other for other in self._copies if not other.tables]:
            self.release(other)
        reserved = sum(copy.reserved_pages for other, copy in self._copies.items() if other is not seq)
        return self._limits.device_pages - reserved

    def _start_copy(self, seq: Sequence, skipped: int) -> Sequence:
        head = self._context // _HEAD_SHARE
        prompt = self._in_vocabulary(seq.tokens[:head] + seq.tokens[head + skipped :])
        seq_input = SequenceInput(prompt, self._context, self._greedy(seq.input.sampling))
        salt = repr(seq.input.cache_salt if self._limits.prefix_caching else seq.order).encode()
        copy = Sequence(seq_input, 0, salt, StopChecker(seq_input, None))
        self._caches.attach(copy, self._caches.find_prefix(copy), spilled=False)
        return copy

    def _in_vocabulary(self, tokens: "array[int]") -> "array[int]":
        """The served model's vocabulary may have a few more tokens. Any other can stand in for those."""
        return array("i", [token if token < self._vocab_size else 0 for token in tokens])

    def _greedy(self, sampling: Sampling) -> Sampling:
        """The likeliest token is the best guess at any temperature. Its logprob says how sure the draft model is."""
        allowed = [token for token in sampling.allowed_token_ids or () if token < self._vocab_size]
        return Sampling(
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias={token: bias for token, bias in sampling.logit_bias.items() if token < self._vocab_size},
            allowed_token_ids=allowed or None,
            logprobs=0,
        )
