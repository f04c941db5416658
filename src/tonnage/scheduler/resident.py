"""The step of the resident sequences: continuous batching with chunked prefill, preemption and drafts.

They run together from the device's pool, and when that is full, the last to arrive is preempted.
"""

from tonnage.core.sizes import ceil_div
from tonnage.scheduler.budget import TokenBudget
from tonnage.scheduler.chunks import add_draft, chunk_tokens, fitting_tokens, prefill_cap
from tonnage.scheduler.queues import LOOKAHEAD, Queues
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import Drafts, ScheduledSeq, Step
from tonnage.spec.kv_layout import PAGE_TOKENS


class ResidentStepBuilder:
    """Builds one step: the running sequences first, then those that it admits, then drafts."""

    def __init__(self, queues: Queues) -> None:
        self._queues, self._limits, self._kv = queues, queues.limits, queues.caches.kv
        self._room = queues.resident_room(queues.spilled)
        self._batch: list[ScheduledSeq] = []
        # Decoding sequences are dealt out among the stages, unless spilled steps take every other turn.
        max_decodes = ceil_div(len(queues.running), 1 if queues.spilled else self._limits.stages)
        self._decoders = set(filter(self._decodes_next, queues.running))
        self._decodes = min(max_decodes, len(self._decoders))
        self._budget = TokenBudget(self._limits.chunk_tokens - self._decodes, prefill_cap(queues))

    def build(self, drafts: Drafts) -> Step | None:
        queues = self._queues
        preemptions = queues.preemptions
        if self._add_running():
            if queues.waiting and queues.preemptions == preemptions:
                self._admit()
            self._extend_cut_prompt()
            if drafts:
                self._add_drafts(drafts)
        if not self._batch:
            return None
        queues.caches.take_snapshots(self._batch)
        return Step(self._batch, queues.pool.take_moves())

    def _decodes_next(self, seq: Sequence) -> bool:
        return seq.unscheduled == 1 or (seq.awaits_token and self._queues.is_fed(seq))

    def _add_running(self) -> bool:
        """Returns False if one has to wait for pages, which nothing later may then take."""
        queues, batch, budget = self._queues, self._batch, self._budget
        index = 0
        while index < len(queues.running):
            seq = queues.running[index]
            decoding = seq in self._decoders
            num_tokens = int(self._decodes > 0) if decoding else budget.offer(seq, seq.scheduled)
            if (seq.input.images or not decoding) and seq.unscheduled:
                num_tokens = chunk_tokens(queues, seq, seq.scheduled, num_tokens, batch)
            if num_tokens:
                missing = self._kv.missing(seq, num_tokens)
                if missing and queues.resident_pages + missing > self._room:
                    # When an open step ends, it may finish the sequence, or free some pages.
                    if seq.scheduled > seq.computed or queues.caches.has_backups:
                        return False
                    queues.preempt(queues.running[-1])
                    continue
                batch.append(ScheduledSeq(seq, seq.scheduled, num_tokens))
                self._kv.grow(seq, num_tokens)
                if decoding:
                    self._decodes -= 1
                else:
                    budget.spend(seq, batch[-1].start, num_tokens)
            index += 1
        return True

    def _admit(self) -> None:
        queues, caches, budget, room = self._queues, self._queues.caches, self._budget, self._room
        passed = 0  # sequences that wait for a slot, for their turn to spill, or for a prompt that is under way
        lookahead = LOOKAHEAD
        promised = sum(seq.pages_to_come for seq in queues.running)
        slot_is_awaited = False  # then no later sequence may keep one in use
        while passed < len(queues.waiting) and budget.left and lookahead and queues.has_seq_slot():
            seq = queues.waiting[passed]
            slot_is_awaited = slot_is_awaited or not queues.has_adapter_slot(seq)
            if seq.pages_needed > room or (slot_is_awaited and seq.input.adapter):
                passed += 1
                continue
            if self._limits.whole_prompts and len(seq.tokens) > budget.left:
                return
            is_short_enough = self._kv.may_have_prefix(seq, len(seq.tokens) - budget.longest(seq))
            prefix = caches.find_prefix(seq) if is_short_enough else None
            if not prefix or not budget.offer(seq, prefix.tokens) or caches.awaits_prefix(seq, prefix, queues.running):
                passed, lookahead = passed + 1, lookahead - 1
                continue
            shared = sum(page.pins > 0 for table in prefix.tables for page in table.pages)
            # Some pages stay free for the running sequences to grow into, or the newcomer would soon be preempted.
            headroom = min(len(queues.running) * len(prefix.tables), room // 16)
            if queues.resident_pages + promised + seq.pages_needed - shared + headroom > room:
                return
            start = prefix.tokens
            num_tokens = fitting_tokens(queues, seq, start, budget.offer(seq, start), self._batch)
            if not num_tokens:
                return
            queues.start(seq, prefix, spilled=False)
            num_tokens = chunk_tokens(queues, seq, start, num_tokens)
            self._kv.grow(seq, num_tokens)
            self._batch.append(ScheduledSeq(seq, start, num_tokens))
            budget.spend(seq, start, num_tokens)
            promised += seq.pages_to_come

    def _extend_cut_prompt(self) -> None:
        """The last prompt that was cut takes back the tokens that later ones have not used."""
        batch, budget = self._batch, self._budget
        if not budget.left:
            return
        for index, (seq, start, num_tokens) in enumerate(batch):
            if seq is budget.last_cut:
                most = min(num_tokens + budget.left, budget.cap, self._max_length_in_room(seq) - start)
                others = batch[:index] + batch[index + 1 :]
                total = max(num_tokens, chunk_tokens(self._queues, seq, start, most, others))
                self._kv.grow(seq, total - num_tokens)
                batch[index] = ScheduledSeq(seq, start, total)

    def _add_drafts(self, drafts: Drafts) -> None:
        """Drafts take only the token budget and the pages that real tokens have left."""
        step_tokens = sum(entry.num_tokens for entry in self._batch)
        for index, (seq, start, num_tokens) in enumerate(self._batch):
            if seq in drafts:
                most = min(self._limits.chunk_tokens - step_tokens, self._max_length_in_room(seq) - start - num_tokens)
                add_draft(self._queues, seq, drafts[seq], step_tokens, most)
                self._kv.grow(seq, seq.drafts)
                self._batch[index] = ScheduledSeq(seq, start, num_tokens + seq.drafts)
                step_tokens += seq.drafts

    def _max_length_in_room(self, seq: Sequence) -> int:
        """The length to which it can grow without preempting another."""
        spare_pages = max(0, self._room - self._queues.resident_pages)
        return (seq.tables[0].end + spare_pages // len(seq.tables)) * PAGE_TOKENS
