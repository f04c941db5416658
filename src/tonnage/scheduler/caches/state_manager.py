"""The state manager: the pages of each sequence's recurrent state, its snapshots, and its backup for drafts.

A running sequence pins its state, and kernels update that in place. A snapshot is a copy of the state at a page
boundary, made before the step that starts there. Nothing holds a snapshot: it is in the prefix cache like any free
page, and so it is evicted, or moves down the tiers. A prefix can be reused only up to a snapshot.

A state can be as large as the KV of thousands of tokens, so snapshots are sparse:
- near the end of a prompt, for the next turn and for the other sequences of a request;
- where a prompt leaves the tokens that it shares with another, such as a system prompt;
- at long intervals;
- at the latest boundary, for the end of the turn and for preemption. This one is rolling: each replaces the last.
"""

import itertools
from bisect import bisect_right, insort
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from tonnage.scheduler.limits import Limits
from tonnage.scheduler.pages import DEVICE, STATE_GROUP, Page, PagePool
from tonnage.scheduler.sequence import Sequence
from tonnage.spec.kv_layout import PAGE_TOKENS

# The next turn often rewrites a prompt's last tokens, in which the chat template opens the answer.
_PROMPT_TAIL_TOKENS = 16
# A snapshot can cost a prefill one more step, which reads all weights again. So it must save more tokens than a step
# computes in that time: an eighth of a chunk, within these bounds.
_MIN_GAIN_TOKENS = (64, 256)
# Snapshots at intervals take at most a quarter as many pages as the KV between them.
_INTERVAL_STATES, _MIN_INTERVAL_TOKENS = 4, 512


@dataclass(slots=True)
class _Snapshot:
    """A copy of a sequence's state after `position` tokens. Any of its pages may have been evicted since."""

    position: int
    pages: list[Page]
    rolling: bool
    published: bool = False  # not until the steps that computed it are committed

    @property
    def is_whole(self) -> bool:
        return all(page.key is not None for page in self.pages)


@dataclass(slots=True)
class _Record:
    """What the manager knows of a running sequence."""

    kept_position: int  # of its latest snapshot that is not rolling, or else where it started
    stops: list[int]  # the positions, in order, at which it is still to take a snapshot
    sources: list[Page]  # the snapshot that it started from, until a step shows that the copy succeeded
    snapshots: list[_Snapshot] = field(default_factory=list)


class StateManager:
    """The allocator of recurrent states and their snapshots, on top of the page pool."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool, self._size, self._caching = pool, limits.state_pages, limits.prefix_caching
        self._kv_groups = len(limits.windows)
        least, most = _MIN_GAIN_TOKENS
        self._min_gain = min(max(least, limits.chunk_tokens // 8), most)
        self._state_tokens = self._size * PAGE_TOKENS // self._kv_groups  # as many take as many pages of KV
        self._interval = max(_MIN_INTERVAL_TOKENS, _INTERVAL_STATES * self._state_tokens)
        self._records: dict[Sequence, _Record] = {}
        self.backups: dict[Sequence, list[Page]] = {}  # for each open step with drafts, the state before it
        self._private_keys = (b"%d" % number for number in itertools.count())

    def find_snapshot(self, seq: Sequence, position: int) -> list[Page] | None:
        """The pages of the sequence's state at this position, if the cache has them all."""
        pages = []
        for key in self._keys(seq, position):
            if key not in self._pool.index:
                return None
            pages.append(self._pool.index[key])
        return pages

    def attach(self, seq: Sequence, snapshot: list[Page], shared_tokens: int) -> None:
        """Give it a state: a copy of `snapshot`, which the caller has acquired and this releases, or else a new one.

        The KV of its first `shared_tokens` is in the cache, so another sequence had those too.
        """
        pool, record = self._pool, _Record(seq.computed, [], snapshot)
        self._records[seq] = record
        if snapshot:
            # Page by page, so that the snapshot and the state need not fit together.
            for source, page in zip(snapshot, self._copies(snapshot), strict=True):
                seq.state.append(page)
                pool.release(source, cache=True)
            record.snapshots.append(_Snapshot(seq.computed, snapshot, rolling=not self._caching, published=True))
        else:
            seq.state = pool.allocate(STATE_GROUP, self._size)
        if self._caching:
            prompt_end = 0 if seq.input.pooling else _boundary(len(seq.input.prompt) - _PROMPT_TAIL_TOKENS)
            # A client that kept the last answer will likely keep this one, so a short turn is spared the extra step.
            kept_answer = bool(snapshot) and snapshot[0].rolling
            if prompt_end - seq.computed >= (_MIN_GAIN_TOKENS[1] if kept_answer else 1):
                self.add_stop(seq, prompt_end)
            # The turn before this one leaves a little KV past its snapshot, which is no sign of a shared prefix.
            if shared_tokens - seq.computed >= 2 * self._min_gain:
                self.add_stop(seq, shared_tokens)

    def add_stop(self, seq: Sequence, position: int) -> None:
        """Have the sequence take a snapshot at a boundary that its prefill has yet to reach, or shortly before it."""
        stops = self._records[seq].stops
        if position not in stops:
            insort(stops, position)

    def will_serve(self, seq: Sequence, cached_tokens: int, shared_tokens: int) -> bool:
        """Whether the sequence will take a snapshot for another, which shares so many tokens and has fewer cached."""
        if shared_tokens - cached_tokens < self._min_gain:
            return False
        record = self._records[seq]
        pending = (snapshot.position for snapshot in record.snapshots if not snapshot.published)
        return any(cached_tokens < position <= shared_tokens for position in (*record.stops, *pending))

    def cut(self, seq: Sequence, start: int, num_tokens: int) -> int:
        """The length of a chunk, shortened if the next one must start at a snapshot.

        A chunk that ends shortly before a stop gives up its last few tokens instead, which saves a step.
        """
        record, end = self._records[seq], start + num_tokens
        nearest = start + (1 if start % PAGE_TOKENS else self._min_gain)  # see `_keeps`
        stop = next((stop for stop in record.stops if stop >= nearest), None)
        if stop is not None and stop <= end:
            return stop - start
        boundary = _boundary(end)
        if end < len(seq.tokens) and boundary > start:
            is_near_stop = stop is not None and stop < boundary + self._min_gain
            if is_near_stop or self._ends_interval(record, boundary):
                return boundary - start
        return num_tokens

    def save(self, seq: Sequence, start: int) -> None:
        """Take a snapshot, if one is due, before the step in which the sequence goes on from `start`."""
        record = self._records[seq]
        if start % PAGE_TOKENS:
            del record.stops[: bisect_right(record.stops, start)]
            return
        kept = self._keeps(record, start)
        del record.stops[: bisect_right(record.stops, start + self._min_gain - 1)]
        if start == record.kept_position or not (kept or self._rolls(record, start)):
            return
        if kept:
            record.kept_position = start
        if self.find_snapshot(seq, start) or not self._has_room():
            return
        if record.snapshots and record.snapshots[-1].rolling:
            self._forget(record.snapshots.pop())
        pages = []
        for page in self._copies(seq.state):
            page.rolling = not kept
            self._pool.publish(page, next(self._private_keys))
            self._pool.unpin([page])
            self._pool.release(page, cache=True)
            pages.append(page)
        record.snapshots.append(_Snapshot(start, pages, rolling=not kept))
        self._publish(seq, record)

    def max_drafts(self, seq: Sequence, spare_pages: int) -> int:
        """Drafts need room for a backup, and end at the next page boundary, where a snapshot may be due."""
        return -len(seq.tokens) % PAGE_TOKENS if spare_pages >= self._size else 0

    def back_up(self, seq: Sequence) -> None:
        """Before a step with drafts."""
        self.backups[seq] = list(self._copies(seq.state))

    def end_drafts(self, seq: Sequence, *, rewind: bool) -> None:
        """Free the backup; or, to `rewind`, make it the state."""
        unwanted = self.backups.pop(seq)
        if rewind:
            unwanted, seq.state = seq.state, unwanted
        self._free(unwanted)

    def advance(self, seq: Sequence) -> None:
        """After one of its steps is committed."""
        record = self._records[seq]
        record.sources = []
        self._publish(seq, record)

    def rests_on(self, seq: Sequence, pages: Collection[Page]) -> bool:
        """Whether its state may be a copy of any of these."""
        return any(page in pages for page in self._records[seq].sources)

    def detach(self, seq: Sequence, *, cache: bool) -> None:
        """Free its state. With `cache`, its last two snapshots count as just used: the next turn starts from one."""
        self._free(seq.state + self.backups.pop(seq, []))
        seq.state = []
        snapshots = []
        for snapshot in self._records.pop(seq).snapshots:
            if cache and snapshot.published and snapshot.is_whole:
                snapshots.append(snapshot)
            else:
                self._forget(snapshot)
        for snapshot in reversed(snapshots[-2:]):
            self._pool.touch(snapshot.pages)

    def _keeps(self, record: _Record, position: int) -> bool:
        """Whether a lasting snapshot is due at this boundary. It stands in for the stops that follow closely."""
        is_near_stop = bool(record.stops) and record.stops[0] < position + self._min_gain
        return is_near_stop or self._ends_interval(record, position)

    def _ends_interval(self, record: _Record, position: int) -> bool:
        return self._caching and position >= record.kept_position + self._interval

    def _rolls(self, record: _Record, position: int) -> bool:
        """Whether the rolling snapshot moves to this boundary.

        If the last was pushed off the device, the pool is crowded. Then they come no faster than KV of their size, so
        that running sequences do not write one another's snapshots to a lower tier in every few steps.
        """
        if position - record.kept_position < self._min_gain:
            return False
        last = record.snapshots[-1] if record.snapshots else None
        if last is None or not last.rolling or self._pool.device.free >= self._size:
            return True
        is_resident = last.is_whole and all(page.tier == DEVICE for page in last.pages)
        return is_resident or position - last.position >= self._state_tokens

    def _has_room(self) -> bool:
        """For a snapshot. One page on the device will do, as its pages can move down one after another."""
        pool = self._pool
        unheld = sum(tier.capacity - tier.held for tier in pool.tiers)
        return unheld >= self._size and pool.pinned < pool.device.capacity

    def _copies(self, sources: list[Page]) -> Iterator[Page]:
        for index, source in enumerate(sources):
            if not self._pool.device.free:
                self._pool.make_room(len(sources) - index)  # for many at once, so that writes are long
            yield self._pool.copy(source)

    def _publish(self, seq: Sequence, record: _Record) -> None:
        for snapshot in record.snapshots:
            if not snapshot.published and snapshot.position <= seq.computed:
                snapshot.published = True
                if snapshot.is_whole:
                    for page, key in zip(snapshot.pages, self._keys(seq, snapshot.position), strict=True):
                        self._pool.rename(page, key)
                else:
                    self._forget(snapshot)

    def _keys(self, seq: Sequence, position: int) -> Iterator[bytes]:
        """Each page of a state is hashed as one more group."""
        groups = range(self._kv_groups, self._kv_groups + self._size)
        return (seq.page_hash(group, position // PAGE_TOKENS - 1) for group in groups)

    def _forget(self, snapshot: _Snapshot) -> None:
        for page in snapshot.pages:
            self._pool.forget(page)

    def _free(self, pages: list[Page]) -> None:
        self._pool.unpin(pages)
        for page in pages:
            self._pool.release(page, cache=False)


def _boundary(position: int) -> int:
    """The last page boundary at or before it."""
    return position // PAGE_TOKENS * PAGE_TOKENS
