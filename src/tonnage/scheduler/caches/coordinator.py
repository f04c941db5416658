"""The cache coordinator: the scheduler's one way to a sequence's KV pages and, if the model has one, its state."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tonnage.scheduler.caches.kv_manager import KVCacheManager
from tonnage.scheduler.caches.state_manager import StateManager
from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import Page, PagePool
from tonnage.scheduler.sequence import PageTable, Sequence
from tonnage.scheduler.step import ScheduledSeq
from tonnage.spec.kv_layout import PAGE_TOKENS


class Prefix(NamedTuple):
    """What the prefix cache has of a sequence."""

    tables: list[PageTable]
    snapshot: list[Page]  # the state at their end
    shared_tokens: int  # whose KV is cached; more than `tokens` if there is no snapshot at their end

    @property
    def tokens(self) -> int:
        return self.tables[0].end * PAGE_TOKENS


class CacheCoordinator:
    """The managers of all kinds of cache, kept in step. They share one page pool."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool, self._limits = pool, limits
        self.kv = KVCacheManager(pool, limits)
        self._states = StateManager(pool, limits) if limits.state_pages else None

    @property
    def has_backups(self) -> bool:
        """Whether open steps with drafts pin pages that their end will free."""
        return bool(self._states and self._states.backups)

    def pages_for(self, tokens: int) -> int:
        return self._limits.state_pages + self.kv.pages_for(tokens)

    def find_prefix(self, seq: Sequence) -> Prefix:
        """The longest prefix that every kind of cache has."""
        lengths = self.kv.cached_lengths(seq)
        if not self._states:
            return Prefix(self.kv.cached_tables(seq, lengths[-1]), [], lengths[-1])
        for tokens in reversed(lengths[1:]):
            if snapshot := self._states.find_snapshot(seq, tokens):
                return Prefix(self.kv.cached_tables(seq, tokens), snapshot, lengths[-1])
        return Prefix(self.kv.cached_tables(seq, 0), [], lengths[-1])

    def plan_sharing(self, started: Iterable[Sequence], waiting: Collection[Sequence]) -> None:
        """Have started sequences take snapshots where waiting ones branch off the rest of their prompts."""
        if not (self._states and self._limits.prefix_caching):
            return
        for seq in started:
            page, end = seq.scheduled // PAGE_TOKENS, (len(seq.input.prompt) - 1) // PAGE_TOKENS
            for other in waiting:
                shared_pages = _shared_pages(seq, other, page, min(end, other.reusable_pages))
                if shared_pages > page:
                    self._states.add_stop(seq, shared_pages * PAGE_TOKENS)

    def awaits_prefix(self, seq: Sequence, prefix: Prefix, others: Iterable[Sequence]) -> bool:
        """Whether one of the others is about to cache more of the sequence, so that waiting saves the work."""
        page = prefix.tokens // PAGE_TOKENS
        if not self._limits.prefix_caching or page >= seq.reusable_pages:
            return False
        for other in others:
            full_pages = (len(other.tokens) - other.drafts) // PAGE_TOKENS
            if page >= full_pages or other.input.priority > seq.input.priority:
                continue
            if self._states:
                shared_pages = _shared_pages(seq, other, page, min(full_pages, seq.reusable_pages))
                if self._states.will_serve(other, prefix.tokens, shared_pages * PAGE_TOKENS):
                    return True
            elif other.computed // PAGE_TOKENS <= page and other.page_hash(0, page) == seq.page_hash(0, page):
                return True
        return False

    def attach(self, seq: Sequence, prefix: Prefix, *, spilled: bool) -> None:
        for page in prefix.snapshot:  # or else making room for the rest could evict it
            self._pool.acquire(page)
        self.kv.attach(seq, prefix.tables, spilled=spilled)
        if self._states:
            self._states.attach(seq, prefix.snapshot, prefix.shared_tokens)

    def cut(self, seq: Sequence, start: int, num_tokens: int) -> int:
        """The length of a running sequence's chunk, shortened if a snapshot is due in it."""
        return self._states.cut(seq, start, num_tokens) if self._states else num_tokens

    def reserve_drafts(self, seq: Sequence, count: int, spare_pages: int) -> int:
        """Returns how many of `count` drafts the caches can take back. They may use `spare_pages` for that."""
        if self._states and count:
            count = min(count, self._states.max_drafts(seq, spare_pages))
            if count:
                self.back_up(seq)
        return count

    def back_up(self, seq: Sequence) -> None:
        """Copy its state, if it has one, so that `advance` can take back the drafts that follow."""
        if self._states:
            self._states.back_up(seq)

    def take_snapshots(self, batch: Iterable[ScheduledSeq]) -> None:
        """Once a step has all its pages pinned. Snapshots take only the room that is left."""
        if self._states:
            for entry in batch:
                self._states.save(entry.seq, entry.start)

    def advance(self, seq: Sequence, num_tokens: int) -> None:
        """End a step of `num_tokens`, of which the sequence's remaining drafts were rejected.

        A state has then taken in wrong tokens, so it goes back to the step's start. The next step computes the accepted
        tokens again, and has no drafts.
        """
        rejected = seq.drafts
        if rejected:
            seq.drop_drafts()
        if not self._states:
            self.kv.advance(seq, num_tokens - rejected)
            return
        if seq in self._states.backups:
            self._states.end_drafts(seq, rewind=rejected > 0)
        if rejected:
            seq.scheduled = seq.computed
        self.kv.advance(seq, 0 if rejected else num_tokens)
        self._states.advance(seq)

    def rests_on(self, seq: Sequence, pages: Collection[Page]) -> bool:
        """Whether a running sequence has any of these pages, or a copy of one."""
        if self._states and self._states.rests_on(seq, pages):
            return True
        return any(page in pages for page in seq.pages())

    def detach(self, seq: Sequence, *, cache: bool) -> None:
        """Free a sequence's pages. Its snapshots are evicted before its KV, without which they are of no use."""
        if self._states and seq.tables:
            self._states.detach(seq, cache=cache)
        self.kv.detach(seq, cache=cache)


def _shared_pages(seq: Sequence, other: Sequence, least: int, most: int) -> int:
    """How many first pages two sequences have in common, from `least` to `most`."""

    def differs(page: int) -> bool:
        return other.page_hash(0, page) != seq.page_hash(0, page)

    return least if most <= least or differs(least) else bisect_left(range(most), True, least, key=differs)
