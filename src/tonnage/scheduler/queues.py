"""The scheduler's queues: which sequences wait, run or are spilled, the open steps, and the room that they leave."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection
from operator import attrgetter

from tonnage.core.sizes import ceil_div
from tonnage.scheduler.caches.coordinator import CacheCoordinator, Prefix
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import PagePool
from tonnage.scheduler.sequence import Sequence
from tonnage.scheduler.step import Step
from tonnage.spec.kv_layout import PAGE_TOKENS

# Device pages, in each group, that resident sequences leave free for the step of a spilled one.
_WORKING_PAGES = 3
# Waiting prompts that are searched for a short one, or for a shared prefix. Each has its pages hashed.
LOOKAHEAD = 256

_by_order = attrgetter("order")


class Queues:
    """Every sequence and open step. Only its methods move a sequence between queues, and its caches go along."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.device_pages, limits.host_pages, limits.disk_pages)
        self.caches = CacheCoordinator(self.pool, limits)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.spilled: deque[Sequence] = deque()
        self.open: deque[Step] = deque()  # oldest first
        self.preemptions = self.queried_tokens = self.hit_tokens = 0

    @property
    def started(self) -> tuple[Sequence, ...]:
        return (*self.running, *self.spilled)

    def enqueue(self, seq: Sequence) -> None:
        if self.has_grown_long(seq):
            seq.become_long()
        seq.pages_needed = self.caches.pages_for(len(seq.tokens))
        insort(self.waiting, seq, key=_by_order)
        self.caches.plan_sharing(self.started, [seq])

    def start(self, seq: Sequence, prefix: Prefix, *, spilled: bool) -> None:
        self._dequeue(seq)
        self.caches.attach(seq, prefix, spilled=spilled)
        if spilled:
            self.spilled.append(seq)
        else:
            insort(self.running, seq, key=_by_order)
        self.caches.plan_sharing([seq], self.waiting[:LOOKAHEAD])
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
            self.queried_tokens += len(seq.tokens)
            self.hit_tokens += seq.computed
        seq.cached_tokens = min(seq.cached_tokens, seq.computed)

    def remove(self, seq: Sequence, *, cache: bool) -> None:
        """Take it out of its queue and of the open steps, and free its pages."""
        if seq.tables:
            (self.spilled if seq.spilled else self.running).remove(seq)
        else:
            self._dequeue(seq)
        for step in self.open:
            step.dropped.add(seq)
        self.caches.detach(seq, cache=cache)

    def preempt(self, seq: Sequence) -> None:
        self.remove(seq, cache=True)
        self.enqueue(seq)
        self.preemptions += 1

    def has_grown_long(self, seq: Sequence) -> bool:
        return not seq.is_long and 0 < self.limits.short_tokens < len(seq.tokens)

    def is_fed(self, seq: Sequence) -> bool:
        """Whether its next step can start without the host knowing the token that it awaits."""
        limits = self.limits
        turns_long = len(seq.tokens) == limits.short_tokens
        may_be_forced = seq.free_tokens <= limits.open_steps
        return limits.feeds_tokens and not (limits.speculative or may_be_forced or turns_long)

    def has_seq_slot(self) -> bool:
        return len(self.running) + len(self.spilled) < self.limits.max_sequences

    def has_adapter_slot(self, seq: Sequence) -> bool:
        if not (adapter := seq.input.adapter):
            return True
        in_use = {other.input.adapter for other in self.started} - {None}
        return adapter in in_use or len(in_use) < self.limits.adapter_slots

    def resident_room(self, spilled: Collection[Sequence]) -> int:
        """The device pages that these spilled sequences leave to resident ones. One page stays free, to swap two."""
        limits = self.limits
        if not spilled:
            return limits.device_pages
        most = sum(self.caches.pages_for(seq.max_length) for seq in spilled)
        working_pages = max(_WORKING_PAGES, ceil_div(limits.bidirectional_tokens, PAGE_TOKENS) + 1)
        working = working_pages * len(limits.windows) + limits.state_pages * len(spilled)
        return limits.device_pages - max(working, most + 1 - limits.host_pages - limits.disk_pages)

    @property
    def resident_pages(self) -> int:
        """What is taken of that room. The backup of a state counts, even a spilled sequence's."""
        return self.pool.pinned - self.limits.state_pages * len(self.spilled)

    def _dequeue(self, seq: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, seq.order, key=_by_order)]
