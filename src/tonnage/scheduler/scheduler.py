"""The scheduler: continuous batching with chunked prefill, preemption and speculative drafts.

A sequence that fits in the pool is resident: those run together, and when the pool is full the last to arrive is
preempted. A longer one is spilled, and runs in steps of its own. It is admitted only when the tiers can hold all that
it may grow to, so it is never preempted and always finishes.

Several steps can be open. Every rank takes them in order, so a later step may move or reuse any page of an earlier one.
A step's pages are shared only once it is committed, so a sequence can leave at any time: its open steps skip it.
"""

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tonnage.core.sequences import DraftTotals, SequenceInput, SequenceOutput, TokenLogprobs
from tonnage.core.sizes import ceil_div
from tonnage.scheduler.budget import TokenBudget
from tonnage.scheduler.drafts import FULL_STEP_TOKENS, Draft
from tonnage.scheduler.kv_cache_manager import KVCacheManager
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE, Move, Page, PagePool
from tonnage.scheduler.sequence import PageTable, Sequence
from tonnage.scheduler.stop_checker import StopChecker
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.text.tokenizer.base import Tokenizer

# Device pages, in each group, that resident sequences leave free for the step of a spilled one.
_WORKING_PAGES = 3
# A spilled sequence's chunk while others run, so that their tokens keep flowing.
_POLITE_CHUNK_TOKENS = 64
# Pages that a spilled sequence takes back to the device in one step, when the others have left it room.
_RECALL_PAGES = 16
# Waiting prompts that a step passes over in search of a short one. Each has its pages hashed.
_LOOKAHEAD = 256

Drafts = Mapping[Sequence, Draft]

_by_order = attrgetter("order")


class ScheduledSeq(NamedTuple):
    """One sequence's part of a step: a prefill chunk, or a decode."""

    seq: Sequence
    start: int
    num_tokens: int  # with the sequence's drafts, or the token that the step before this one samples


@dataclass
class Step:
    """The scheduler's output: the batch of one forward pass, and the page copies to make before it."""

    seqs: list[ScheduledSeq]
    moves: list[Move]
    spilled: bool = False
    dropped: set[Sequence] = field(default_factory=set)  # they have finished or been preempted since it opened

    @property
    def live_seqs(self) -> list[ScheduledSeq]:
        return [entry for entry in self.seqs if entry.seq not in self.dropped] if self.dropped else self.seqs


class Scheduler:
    """The owner of every sequence and page. A step is `schedule(drafts)`, a forward pass, and `commit(results)`."""

    def __init__(self, limits: Limits, tokenizer: Tokenizer | None = None) -> None:
        """Only sequences with stop strings need the tokenizer."""
        self.limits = limits
        self.pool = PagePool(limits.device_pages, limits.host_pages, limits.disk_pages)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.spilled: deque[Sequence] = deque()
        self.open: deque[Step] = deque()  # oldest first
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self.drafted = DraftTotals()
        self._tokenizer = tokenizer
        self._kv_cache = KVCacheManager(self.pool, limits)
        self._arrivals = itertools.count()
        # Time is split evenly between resident and spilled sequences. A spilled step waits until it has been earned.
        self._earned_ns = 0
        self._spilled_step_ns = 1

    def add(self, seq_input: SequenceInput) -> Sequence:
        arrival = next(self._arrivals)
        # With caching off, a salt of its own lets a sequence find only the pages that it left when it was preempted.
        salt = repr(seq_input.cache_salt if self.limits.prefix_caching else arrival).encode()
        seq = Sequence(seq_input, arrival, salt, StopChecker(seq_input, self._tokenizer))
        self._enqueue(seq)
        return seq

    def finish(self, seq: Sequence, *, cache: bool = True) -> None:
        """Remove a sequence. Without `cache`, the pages that it alone holds leave the prefix cache."""
        if seq.tables:
            (self.spilled if seq.spilled else self.running).remove(seq)
        else:
            self._dequeue(seq)
        self._detach(seq, cache=cache and self._kv_cache.caching)

    def draft_candidates(self) -> list[Sequence]:
        """The sequences whose drafts the next step could use, so that a proposer spends nothing on the others."""
        candidates, cap = list(self.spilled), self._prefill_cap()
        if sum(min(seq.unscheduled, cap) for seq in self.running) < FULL_STEP_TOKENS * self.limits.stages:
            candidates += self.running
        return [seq for seq in candidates if seq.is_decoding and seq.unscheduled and not seq.input.sampling.constraint]

    def schedule(self, drafts: Drafts) -> Step | None:
        """Opens a step, unless an open one must end first. Read its sequences' tables before calling anything else."""
        if self.open and not self._may_run_ahead():
            return None
        if self.limits.short_tokens:
            for seq in (*self.running, *self.spilled):
                if self._has_grown_long(seq):
                    self.finish(seq)
                    self._enqueue(seq)
        self._admit_spilled()
        step = self._next_step(drafts)
        if step:
            self.open.append(step)
        return step

    def lose_pages(self, pages: Collection[Page]) -> list[Sequence]:
        """These pages hold garbage. Returns the sequences that cannot go on, which the caller must finish.

        A resident sequence computes its lost pages again. A spilled one would only lose them again.
        """
        for page in pages:
            self.pool.forget(page)
        harmed = [seq for seq in (*self.running, *self.spilled) if any(page in pages for page in seq.pages())]
        failed = [seq for seq in harmed if seq.spilled]
        for seq in harmed:
            if not seq.spilled:
                self._preempt(seq)
        return failed

    def commit(self, results: list[list[TokenLogprobs]], elapsed_ns: int) -> list[SequenceOutput]:
        """Close the oldest step: verify its drafts, append the new tokens, and finish the sequences that stop.

        For each of `step.seqs`, `results` has its scored prompt tokens, and then its sampled ones.
        """
        step = self.open.popleft()
        outputs: list[SequenceOutput] = []
        finished = []
        for entry, own_results in zip(step.seqs, results, strict=True):
            if entry.seq not in step.dropped:
                outputs += self._commit_seq(entry, own_results)
                if outputs[-1].finish_reason or outputs[-1].error:
                    finished.append(entry.seq)
        self._account_time(step, elapsed_ns)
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
        self._kv_cache.advance(seq, num_tokens - seq.drafts)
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

    def _account_time(self, step: Step, elapsed_ns: int) -> None:
        if step.spilled:
            had_earned = self._earned_ns >= self._spilled_step_ns  # or else it ran because no other could
            self._earned_ns = min(0, self._earned_ns - elapsed_ns) if had_earned else 0
            self._spilled_step_ns = max(1, elapsed_ns)
        elif self.spilled:
            self._earned_ns += elapsed_ns
        else:
            self._earned_ns, self._spilled_step_ns = 0, 1

    def _may_run_ahead(self) -> bool:
        """Whether one more step may open. With a single stage, it must hold every sequence that is decoding.

        Two half batches would take twice as long as a whole one.
        """
        if len(self.open) == self.limits.open_steps:
            return False
        return self.limits.stages > 1 or all(self._is_fed(seq) for seq in self.running if seq.awaits_token)

    def _is_fed(self, seq: Sequence) -> bool:
        """Whether its next step can do without the host knowing the token that it awaits."""
        limits = self.limits
        turns_long = len(seq.tokens) == limits.short_tokens
        return limits.feeds_tokens and not (limits.speculative or seq.input.sampling.reads_output or turns_long)

    def _next_step(self, drafts: Drafts) -> Step | None:
        if self.spilled and self._has_earned_a_turn():
            step = self._schedule_spilled(drafts)
            if step:
                return step
        if batch := self._schedule_resident(self._resident_room(self.spilled), drafts):
            return Step(batch, self.pool.take_moves())
        return None if self.running else self._schedule_spilled(drafts)

    def _has_earned_a_turn(self) -> bool:
        return self._earned_ns >= self._spilled_step_ns * (1 + sum(step.spilled for step in self.open))

    def _resident_room(self, spilled: Collection[Sequence]) -> int:
        """The device pages that these spilled sequences leave to resident ones. One page stays free, to swap two."""
        limits = self.limits
        if not spilled:
            return limits.device_pages
        most = sum(self._kv_cache.pages_for(seq.max_length) for seq in spilled)
        working_pages = max(_WORKING_PAGES, ceil_div(limits.bidirectional_tokens, PAGE_TOKENS) + 1)
        working = working_pages * len(limits.windows) + limits.state_pages * len(spilled)
        return limits.device_pages - max(working, most + 1 - limits.host_pages - limits.disk_pages)

    @property
    def _resident_pages(self) -> int:
        return self.pool.pinned - self.limits.state_pages * len(self.spilled)

    def _has_seq_slot(self) -> bool:
        return len(self.running) + len(self.spilled) < self.limits.max_sequences

    def _has_adapter_slot(self, seq: Sequence) -> bool:
        if not (adapter := seq.input.adapter):
            return True
        in_use = {other.input.adapter for other in (*self.running, *self.spilled)} - {None}
        return adapter in in_use or len(in_use) < self.limits.adapter_slots

    def _admit_spilled(self) -> None:
        """Only from the head of the queue: the room that it takes must not starve an earlier sequence."""
        if not self.waiting or not self._has_seq_slot():
            return
        seq, room = self.waiting[0], self._resident_room(self.spilled)
        if seq.pages_needed <= room or not self._has_adapter_slot(seq):
            return
        room_after = self._resident_room([*self.spilled, seq])
        if self.spilled and room_after < room:  # a second one may join only if the others keep what they have
            return
        prefix = self._kv_cache.find_prefix(seq)
        if self._awaits_prefix(seq, prefix, (*self.running, *self.spilled)):
            return
        while self._resident_pages > room_after:
            self._preempt(self.running[-1])
        self._start(seq, prefix, spilled=True)
        self.spilled.append(seq)

    def _schedule_resident(self, room: int, drafts: Drafts) -> list[ScheduledSeq]:
        batch: list[ScheduledSeq] = []
        preemptions, index = self.preemptions, 0
        # Decoding sequences are dealt out among the stages, unless spilled steps take every other turn.
        max_decodes = ceil_div(len(self.running), 1 if self.spilled else self.limits.stages)
        decoders = set(filter(self._decodes_next, self.running))
        decodes = min(max_decodes, len(decoders))
        budget = TokenBudget(self.limits.chunk_tokens - decodes, self._prefill_cap())
        while index < len(self.running):
            seq = self.running[index]
            decoding = seq in decoders
            num_tokens = int(decodes > 0) if decoding else budget.offer(seq, seq.scheduled)
            if seq.input.images and seq.unscheduled:
                num_tokens = self._chunk(seq, seq.scheduled, num_tokens, batch)
            if num_tokens:
                missing = self._kv_cache.missing(seq, num_tokens)
                if missing and self._resident_pages + missing > room:
                    if seq.scheduled > seq.computed:  # when its step ends, it may finish, or free some pages
                        return batch
                    self._preempt(self.running[-1])
                    continue
                batch.append(ScheduledSeq(seq, seq.scheduled, num_tokens))
                self._kv_cache.grow(seq, num_tokens)
                if decoding:
                    decodes -= 1
                else:
                    budget.spend(seq, batch[-1].start, num_tokens)
            index += 1
        if self.waiting and self.preemptions == preemptions:
            self._admit_resident(batch, budget, room)
        self._extend_cut_prompt(batch, budget, room)
        if drafts:
            self._add_resident_drafts(batch, room, drafts)
        return batch

    def _decodes_next(self, seq: Sequence) -> bool:
        return seq.unscheduled == 1 or (seq.awaits_token and self._is_fed(seq))

    def _prefill_cap(self) -> int:
        """The most tokens of one prompt in a step. As in vLLM, the threshold does not slow a sequence that is alone."""
        limits, seqs = self.limits, len(self.waiting) + len(self.running) + len(self.spilled)
        if limits.long_prefill_tokens and seqs > 1 and not limits.whole_prompts:
            return min(limits.long_prefill_tokens, limits.chunk_tokens)
        return limits.chunk_tokens

    def _extend_cut_prompt(self, batch: list[ScheduledSeq], budget: TokenBudget, room: int) -> None:
        """The last prompt that was cut takes back the tokens that later ones have not used."""
        if not budget.left:
            return
        for index, (seq, start, num_tokens) in enumerate(batch):
            if seq is budget.last_cut:
                most = min(num_tokens + budget.left, budget.cap, self._max_length_in_room(seq, room) - start)
                total = max(num_tokens, self._chunk(seq, start, most, batch[:index] + batch[index + 1 :]))
                self._kv_cache.grow(seq, total - num_tokens)
                batch[index] = ScheduledSeq(seq, start, total)

    def _max_length_in_room(self, seq: Sequence, room: int) -> int:
        """The length to which it can grow without preempting another."""
        spare_pages = max(0, room - self._resident_pages)
        return (seq.tables[0].end + spare_pages // len(seq.tables)) * PAGE_TOKENS

    def _chunk(self, seq: Sequence, start: int, most: int, batch: Iterable[ScheduledSeq] = ()) -> int:
        """How many of its tokens can join this batch. They end before an image whose file the step has no room for."""
        num_tokens = min(len(seq.tokens) - start, most)
        if seq.input.images:
            num_tokens = seq.bidirectional.trimmed(start, num_tokens)
            file_bytes = sum(len(image.data) for other, *span in batch for image in other.images_in(*span))
            for image in seq.images_in(start, num_tokens):
                file_bytes += len(image.data)
                if file_bytes > self.limits.image_bytes:
                    return max(0, image.start - start)
        return num_tokens

    def _add_resident_drafts(self, batch: list[ScheduledSeq], room: int, drafts: Drafts) -> None:
        """Drafts take only the token budget and the pages that real tokens have left."""
        step_tokens = sum(entry.num_tokens for entry in batch)
        for index, (seq, start, num_tokens) in enumerate(batch):
            if seq in drafts:
                most = min(
                    self.limits.chunk_tokens - step_tokens, self._max_length_in_room(seq, room) - start - num_tokens
                )
                self._add_draft(seq, drafts[seq], step_tokens, most)
                self._kv_cache.grow(seq, seq.drafts)
                batch[index] = ScheduledSeq(seq, start, num_tokens + seq.drafts)
                step_tokens += seq.drafts

    def _add_draft(self, seq: Sequence, draft: Draft, step_tokens: int, most: int) -> None:
        """Put up to `most` of the draft's tokens after the sequence's own."""
        if not seq.is_decoding:  # it has been preempted since the draft was made
            return
        most = min(most, draft.worthwhile(step_tokens, seq.spilled), seq.max_length - len(seq.tokens) - 1)
        if self.limits.short_tokens and not seq.is_long:
            most = min(most, self.limits.short_tokens - len(seq.tokens))
        seq.drafts = max(0, most)
        seq.tokens.extend(draft.tokens[: seq.drafts])

    def _admit_resident(self, batch: list[ScheduledSeq], budget: TokenBudget, room: int) -> None:
        passed = 0  # sequences that wait for a slot, for their turn to spill, or for a prompt that is under way
        lookahead = _LOOKAHEAD
        promised = sum(seq.pages_to_come for seq in self.running)
        slot_is_awaited = False  # then no later sequence may keep one in use
        while passed < len(self.waiting) and budget.left and lookahead and self._has_seq_slot():
            seq = self.waiting[passed]
            slot_is_awaited = slot_is_awaited or not self._has_adapter_slot(seq)
            if seq.pages_needed > room or (slot_is_awaited and seq.input.adapter):
                passed += 1
                continue
            if self.limits.whole_prompts and len(seq.tokens) > budget.left:
                return
            is_short_enough = self._kv_cache.may_have_prefix(seq, len(seq.tokens) - budget.longest(seq))
            prefix = self._kv_cache.find_prefix(seq) if is_short_enough else []
            start = prefix[0].end * PAGE_TOKENS if prefix else 0
            if not prefix or not budget.offer(seq, start) or self._awaits_prefix(seq, prefix, self.running):
                passed, lookahead = passed + 1, lookahead - 1
                continue
            shared = sum(page.pins > 0 for table in prefix for page in table.pages)
            # Some pages stay free for the running sequences to grow into, or the newcomer would soon be preempted.
            headroom = min(len(self.running) * len(prefix), room // 16)
            if self._resident_pages + promised + seq.pages_needed - shared + headroom > room:
                return
            num_tokens = self._chunk(seq, start, budget.offer(seq, start), batch)
            if not num_tokens:
                return
            self._start(seq, prefix, spilled=False)
            insort(self.running, seq, key=_by_order)
            self._kv_cache.grow(seq, num_tokens)
            batch.append(ScheduledSeq(seq, start, num_tokens))
            budget.spend(seq, start, num_tokens)
            promised += seq.pages_to_come

    def _awaits_prefix(self, seq: Sequence, prefix: list[PageTable], others: Iterable[Sequence]) -> bool:
        """Whether one of the others is about to compute the sequence's next page, so that waiting saves the work."""
        page = prefix[0].end
        if not self._kv_cache.caching or page >= seq.reusable_pages:
            return False
        return any(
            other.computed // PAGE_TOKENS <= page < (len(other.tokens) - other.drafts) // PAGE_TOKENS
            and other.input.priority <= seq.input.priority
            and other.page_hash(0, page) == seq.page_hash(0, page)
            for other in others
        )

    def _schedule_spilled(self, drafts: Drafts) -> Step | None:
        seq, pool = next(filter(self._can_go_on, self.spilled), None), self.pool
        if seq is None:
            return None
        self.spilled.remove(seq)
        self.spilled.append(seq)
        start = seq.scheduled
        writable = (self.limits.device_pages - pool.pinned) // len(seq.tables) * PAGE_TOKENS - start % PAGE_TOKENS
        chunk = min(self._prefill_cap(), _POLITE_CHUNK_TOKENS) if self.running else self._prefill_cap()
        chunk = max(chunk, seq.bidirectional.min_chunk(start))
        decoding = start == len(seq.tokens) - 1
        if seq in drafts:
            self._add_draft(seq, drafts[seq], 1, min(chunk, writable) - 1)
        num_tokens = self._chunk(seq, start, min(chunk, writable))
        pinned = [page for table in seq.tables for page in table.pages[start // PAGE_TOKENS - table.first :]]
        pool.pin(pinned)
        pinned += self._kv_cache.grow(seq, num_tokens)
        spare = pool.device.capacity - pool.device.held - len(seq.tables)
        if decoding and spare > 0 and not self.running:
            recalled = [page for page in seq.pages() if page.tier != DEVICE][-min(spare, _RECALL_PAGES) :]
            pool.pin(recalled)
            pinned += recalled
        pool.unpin(pinned)  # only a later step can move them
        return Step([ScheduledSeq(seq, start, num_tokens)], pool.take_moves(), spilled=True)

    def _can_go_on(self, seq: Sequence) -> bool:
        """Windows let go of pages when a step ends, so a spilled sequence may have to wait to stay within its room."""
        if seq.scheduled == seq.computed:
            return True
        num_tokens = min(len(seq.tokens) - seq.scheduled, self.limits.chunk_tokens)
        pages = len(seq.state) + len(seq.pages()) + self._kv_cache.missing(seq, num_tokens)
        return num_tokens > 0 and pages <= self._kv_cache.pages_for(seq.max_length)

    def _start(self, seq: Sequence, prefix: list[PageTable], *, spilled: bool) -> None:
        self._dequeue(seq)
        self._kv_cache.attach(seq, prefix, spilled=spilled)
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
            self.queried_tokens += len(seq.tokens)
            self.hit_tokens += seq.computed
        seq.cached_tokens = min(seq.cached_tokens, seq.computed)

    def _preempt(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self._detach(seq, cache=True)
        self._enqueue(seq)
        self.preemptions += 1

    def _detach(self, seq: Sequence, *, cache: bool) -> None:
        for step in self.open:
            step.dropped.add(seq)
        self._kv_cache.detach(seq, cache=cache)

    def _has_grown_long(self, seq: Sequence) -> bool:
        return not seq.is_long and 0 < self.limits.short_tokens < len(seq.tokens)

    def _enqueue(self, seq: Sequence) -> None:
        if self._has_grown_long(seq):
            seq.become_long()
        seq.pages_needed = self._kv_cache.pages_for(len(seq.tokens))
        insort(self.waiting, seq, key=_by_order)

    def _dequeue(self, seq: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, seq.order, key=_by_order)]
