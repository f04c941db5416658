"""Decides what each step computes.

A sequence that fits in the pool is resident: those run together, and when the pool is full the last to arrive is
preempted. A longer one is spilled, and runs in steps of its own. It is admitted only when the tiers can hold all that
it may grow to, so it is never preempted and always finishes.

Several steps can be open. Every rank takes them in order, so a later step may move or reuse any page of an earlier one.
What a step computed is shared only once it is committed, so a sequence can leave at any time: its open work is dropped.
"""

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tonnage.core.sequences import SequenceInput
from tonnage.core.sizes import ceil_div
from tonnage.scheduler.budget import TokenBudget
from tonnage.scheduler.kv_cache_manager import KVCacheManager
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.ngram import NgramProposer
from tonnage.scheduler.pages import DEVICE, Move, Page, PagePool
from tonnage.scheduler.sequence import PageTable, Sequence
from tonnage.spec.kv_layout import PAGE_TOKENS

# Device pages, in each group, that resident sequences leave free for the step of a spilled one.
_WORKING_PAGES = 3
# A spilled sequence's chunk while others run, so that their tokens keep flowing.
_POLITE_CHUNK_TOKENS = 64
# Pages that a spilled sequence takes back to the device in one step, when the others have left it room.
_RECALL_PAGES = 16
# Waiting prompts that a step passes over in search of a short one. Each has its pages hashed.
_LOOKAHEAD = 256

_by_order = attrgetter("order")


class ScheduledSeq(NamedTuple):
    seq: Sequence
    start: int
    num_tokens: int  # with the sequence's drafts, or the token that the step before this one draws


@dataclass
class Step:
    seqs: list[ScheduledSeq]
    moves: list[Move]
    spilled: bool = False
    dropped: set[Sequence] = field(default_factory=set)  # they have finished or been preempted since it opened

    @property
    def live_seqs(self) -> list[ScheduledSeq]:
        return [entry for entry in self.seqs if entry.seq not in self.dropped] if self.dropped else self.seqs


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.device_pages, limits.host_pages, limits.disk_pages)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.spilled: deque[Sequence] = deque()
        self.open: deque[Step] = deque()  # oldest first
        self.preemptions = self.queried_tokens = self.hit_tokens = 0
        self._kv_cache = KVCacheManager(self.pool, limits)
        # A state cannot be wound back past a rejected draft.
        self._drafter = NgramProposer(limits.speculation) if limits.speculation and not limits.state_pages else None
        self._arrivals = itertools.count()
        # Resident steps earn the time that a spilled step spends, in advance.
        self._earned_ns = 0
        self._spilled_step_ns = 1

    def add(self, seq_input: SequenceInput) -> Sequence:
        arrival = next(self._arrivals)
        # With caching off, a salt of its own lets a sequence find only the pages that it left when it was preempted.
        salt = repr(seq_input.cache_salt if self.limits.prefix_caching else arrival).encode()
        seq = Sequence(seq_input, arrival, salt)
        self._enqueue(seq)
        return seq

    def finish(self, seq: Sequence, *, cache: bool = True) -> None:
        """Without `cache`, the pages that it alone holds leave the prefix cache."""
        if seq.tables:
            (self.spilled if seq.spilled else self.running).remove(seq)
        else:
            self._dequeue(seq)
        self._detach(seq, cache=cache and self._kv_cache.caching)

    def schedule(self) -> Step | None:
        """Opens a step, unless an open one must end first. Read its sequences' tables before calling anything else."""
        if self.open and not self._may_run_ahead():
            return None
        for seq in (*self.running, *self.spilled) if self.limits.short_tokens else ():
            if self._has_grown_long(seq):
                self.finish(seq)
                self._enqueue(seq)
        self._admit_spilled()
        step = self._next_step()
        if step:
            self.open.append(step)
        return step

    def lose_pages(self, pages: Collection[Page]) -> list[Sequence]:
        """These pages hold garbage. Returns the sequences that cannot go on, which the caller must finish.

        A resident sequence computes its lost pages again. A spilled one would only lose them again.
        """
        for page in pages:
            self.pool.forget(page)
        harmed = [r for r in (*self.running, *self.spilled) if any(page in pages for page in r.pages())]
        failed = [seq for seq in harmed if seq.spilled]
        for seq in harmed:
            if not seq.spilled:
                self._preempt(seq)
        return failed

    def commit(self, elapsed_ns: int) -> None:
        """Close the oldest step. Drafts that have not been accepted by now are dropped."""
        step = self.open.popleft()
        for seq, _, num_tokens in step.live_seqs:
            self._kv_cache.advance(seq, num_tokens - seq.drafts)
        if step.spilled:
            had_earned = self._earned_ns >= self._spilled_step_ns  # or else it ran because no other could
            self._earned_ns = min(0, self._earned_ns - elapsed_ns) if had_earned else 0
            self._spilled_step_ns = max(1, elapsed_ns)
        elif self.spilled:
            self._earned_ns += elapsed_ns
        else:
            self._earned_ns, self._spilled_step_ns = 0, 1

    def _may_run_ahead(self) -> bool:
        """A single stage leaves no sequence out to get ahead: two half batches take twice as long as a whole one."""
        if len(self.open) == self.limits.open_steps:
            return False
        return self.limits.stages > 1 or all(self._is_fed(r) for r in self.running if r.awaits_token)

    def _is_fed(self, seq: Sequence) -> bool:
        """Whether its next step can do without the host knowing the token that it awaits."""
        limits = self.limits
        turns_long = len(seq.tokens) == limits.short_tokens
        return limits.feeds_tokens and not (self._drafter or seq.input.sampling.reads_output or turns_long)

    def _next_step(self) -> Step | None:
        if self.spilled and self._has_earned_a_turn() and (step := self._spilled_step()):
            return step
        if batch := self._schedule_resident(self._room(self.spilled)):
            return Step(batch, self.pool.take_moves())
        return None if self.running else self._spilled_step()

    def _has_earned_a_turn(self) -> bool:
        return self._earned_ns >= self._spilled_step_ns * (1 + sum(step.spilled for step in self.open))

    def _room(self, spilled: Collection[Sequence]) -> int:
        """The device pages that these spilled sequences leave to resident ones. One page stays free, to swap two."""
        limits = self.limits
        if not spilled:
            return limits.device_pages
        most = sum(self._kv_cache.pages_for(seq.max_length) for seq in spilled)
        working = _WORKING_PAGES * len(limits.windows) + limits.state_pages * len(spilled)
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
        seq, room = self.waiting[0], self._room(self.spilled)
        if seq.pages_needed <= room or not self._has_adapter_slot(seq):
            return
        room_after = self._room([*self.spilled, seq])
        if self.spilled and room_after < room:  # a second one may join only if the others keep what they have
            return
        prefix = self._kv_cache.find_prefix(seq)
        if self._awaits_prefix(seq, prefix, (*self.running, *self.spilled)):
            return
        while self._resident_pages > room_after:
            self._preempt(self.running[-1])
        self._start(seq, prefix, spilled=True)
        self.spilled.append(seq)

    def _schedule_resident(self, room: int) -> list[ScheduledSeq]:
        batch: list[ScheduledSeq] = []
        preemptions, index = self.preemptions, 0
        # Decoding sequences are dealt out among the stages, unless spilled steps take every other turn.
        seq_slots = ceil_div(len(self.running), 1 if self.spilled else self.limits.stages)
        decoders = set(filter(self._decodes_next, self.running))
        decodes = min(seq_slots, len(decoders))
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
        if self._drafter:
            self._draft_resident(batch, room)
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
        for index, (seq, start, num_tokens) in enumerate(batch if budget.left else ()):
            if seq is budget.last_cut:
                most = min(num_tokens + budget.left, budget.cap, self._reach(seq, room) - start)
                total = self._chunk(seq, start, most, batch[:index] + batch[index + 1 :])
                self._kv_cache.grow(seq, total - num_tokens)
                batch[index] = ScheduledSeq(seq, start, total)

    def _reach(self, seq: Sequence, room: int) -> int:
        """The length to which it can grow without preempting another."""
        spare_pages = max(0, room - self._resident_pages)
        return (seq.tables[0].end + spare_pages // len(seq.tables)) * PAGE_TOKENS

    def _chunk(self, seq: Sequence, start: int, most: int, batch: Iterable[ScheduledSeq] = ()) -> int:
        """How many of its tokens can join this work. They end before an image whose file the step has no room for."""
        num_tokens = min(len(seq.tokens) - start, most)
        if seq.input.images:
            file_bytes = sum(len(image.data) for other, *span in batch for image in other.images_in(*span))
            for image in seq.images_in(start, num_tokens):
                if (file_bytes := file_bytes + len(image.data)) > self.limits.image_bytes:
                    return max(0, image.start - start)
        return num_tokens

    def _draft_resident(self, batch: list[ScheduledSeq], room: int) -> None:
        """Drafts take only the rows and pages that real tokens have left."""
        step_tokens = sum(item.num_tokens for item in batch)
        for index, (seq, start, num_tokens) in enumerate(batch):
            most = min(self.limits.chunk_tokens - step_tokens, self._reach(seq, room) - start - num_tokens)
            if drafts := self._draft(seq, step_tokens, most):
                self._kv_cache.grow(seq, drafts)
                batch[index] = ScheduledSeq(seq, start, num_tokens + drafts)
                step_tokens += drafts

    def _draft(self, seq: Sequence, step_tokens: int, most: int) -> int:
        """Put guesses after the tokens of a sequence that is decoding. Returns how many."""
        if self._drafter and len(seq.input.prompt) <= seq.computed == len(seq.tokens) - 1:
            if self.limits.short_tokens and not seq.is_long:
                most = min(most, self.limits.short_tokens - len(seq.tokens))
            drafts = self._drafter.propose_for(seq, step_tokens)[:most]
            seq.tokens.extend(drafts)
            seq.drafts = len(drafts)
        return seq.drafts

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
            if not (num_tokens := self._chunk(seq, start, budget.offer(seq, start), batch)):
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
            and other.key(0, page) == seq.key(0, page)
            for other in others
        )

    def _spilled_step(self) -> Step | None:
        seq, pool = next(filter(self._can_go_on, self.spilled), None), self.pool
        if seq is None:
            return None
        self.spilled.remove(seq)
        self.spilled.append(seq)
        start = seq.scheduled
        writable = (self.limits.device_pages - pool.pinned) // len(seq.tables) * PAGE_TOKENS - start % PAGE_TOKENS
        chunk = min(self._prefill_cap(), _POLITE_CHUNK_TOKENS) if self.running else self._prefill_cap()
        decoding = start == len(seq.tokens) - 1
        self._draft(seq, 1, min(chunk, writable) - 1)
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
