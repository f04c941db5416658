"""The steps of spilled sequences: those that are too long for the device's pool. Each runs in steps of its own.

One is admitted only when the tiers can hold all that it may grow to, so it is never preempted and always finishes.
"""

from tonnage.scheduler.chunks import add_draft, chunk_tokens, prefill_cap
from tonnage.scheduler.pages import DEVICE
from tonnage.scheduler.queues import Queues
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import Drafts, ScheduledSeq, Step
from tonnage.spec.kv_layout import PAGE_TOKENS

# A spilled sequence's chunk while others run, so that their tokens keep flowing.
_POLITE_CHUNK_TOKENS = 64
# Pages that a spilled sequence takes back to the device in one step, when the others have left it room.
_RECALL_PAGES = 16


class SpilledScheduler:
    """Admits spilled sequences, builds their steps, and splits the time evenly between them and the resident ones."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._earned_ns = 0  # by resident steps; a spilled step waits until its time has been earned
        self._step_ns = 1

    def admit(self) -> None:
        """Only from the head of the queue: the room that it takes must not starve an earlier sequence."""
        queues = self._queues
        if not queues.waiting or not queues.has_seq_slot():
            return
        seq, room = queues.waiting[0], queues.resident_room(queues.spilled)
        if seq.pages_needed <= room or not queues.has_adapter_slot(seq):
            return
        room_after = queues.resident_room([*queues.spilled, seq])
        if queues.spilled and room_after < room:  # a second one may join only if the others keep what they have
            return
        prefix = queues.caches.find_prefix(seq)
        if queues.caches.awaits_prefix(seq, prefix, queues.started):
            return
        while queues.resident_pages > room_after:
            queues.preempt(queues.running[-1])
        queues.start(seq, prefix, spilled=True)

    def has_earned_a_turn(self) -> bool:
        return self._earned_ns >= self._step_ns * (1 + sum(step.spilled for step in self._queues.open))

    def account_time(self, step: Step, elapsed_ns: int) -> None:
        if step.spilled:
            had_earned = self._earned_ns >= self._step_ns  # or else it ran because no other could
            self._earned_ns = min(0, self._earned_ns - elapsed_ns) if had_earned else 0
            self._step_ns = max(1, elapsed_ns)
        elif self._queues.spilled:
            self._earned_ns += elapsed_ns
        else:
            self._earned_ns, self._step_ns = 0, 1

    def build_step(self, drafts: Drafts) -> Step | None:
        queues, pool = self._queues, self._queues.pool
        seq = next(filter(self._can_go_on, queues.spilled), None)
        if seq is None:
            return None
        queues.spilled.remove(seq)
        queues.spilled.append(seq)
        start = seq.scheduled
        writable = (pool.device.capacity - pool.pinned) // len(seq.tables) * PAGE_TOKENS - start % PAGE_TOKENS
        chunk = min(prefill_cap(queues), _POLITE_CHUNK_TOKENS) if queues.running else prefill_cap(queues)
        chunk = max(chunk, seq.bidirectional.min_chunk(start))
        decoding = start == len(seq.tokens) - 1
        if seq in drafts:
            add_draft(queues, seq, drafts[seq], 1, min(chunk, writable) - 1)
        batch = [ScheduledSeq(seq, start, chunk_tokens(queues, seq, start, min(chunk, writable)))]
        queues.caches.take_snapshots(batch)  # first, as the step may go on to pin the whole pool
        pinned = [page for table in seq.tables for page in table.pages[start // PAGE_TOKENS - table.first :]]
        pool.pin(pinned)
        pinned += queues.caches.kv.grow(seq, batch[0].num_tokens)
        spare = pool.device.capacity - pool.device.held - len(seq.tables)
        if decoding and spare > 0 and not queues.running:
            recalled = [page for page in seq.pages() if page.tier != DEVICE][-min(spare, _RECALL_PAGES) :]
            pool.pin(recalled)
            pinned += recalled
        pool.unpin(pinned)  # only a later step can move them
        return Step(batch, pool.take_moves(), spilled=True)

    def _can_go_on(self, seq: Sequence) -> bool:
        """Windows let go of pages when a step ends, so a spilled sequence may have to wait to stay within its room."""
        if seq.scheduled == seq.computed:
            return True
        caches = self._queues.caches
        num_tokens = min(len(seq.tokens) - seq.scheduled, self._queues.limits.chunk_tokens)
        pages = len(seq.state) + len(seq.pages()) + caches.kv.missing(seq, num_tokens)
        return num_tokens > 0 and pages <= caches.pages_for(seq.max_length)
