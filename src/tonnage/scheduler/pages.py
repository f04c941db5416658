"""The page pool (vLLM's block pool): each KV page's reference count, tier and prefix hash.

A page is in exactly one tier. On the device it is pinned (a step needs it there), loose (in use, but free to move down)
or evictable (only the prefix cache has it). Room is made from evictable pages, oldest first, then from loose ones.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

DEVICE, HOST, DISK = range(3)
STATE_GROUP = -1  # of the pages of recurrent states and their snapshots


@dataclass(slots=True, eq=False)
class Page:
    """One block of the KV cache: 32 tokens of one group of layers, or a part of a state, in a slot of one tier."""

    group: int
    slot: int
    tier: int = DEVICE
    ref_count: int = 1
    pins: int = 1
    key: bytes | None = None  # its prefix hash; set once it is full, and so will never change
    rolling: bool = False  # it is part of a sequence's latest snapshot, and so of the state after an answer


class Move(NamedTuple):
    """A copy of a page between a slot of the device and one of a tier. Moves must be made in order, before the step.

    That tier is a lower one, except in a copy that `PagePool.copy` makes of a page on the device.
    """

    page: Page
    device_slot: int
    tier: int
    tier_slot: int
    inward: bool


class Tier:
    """The free list of one level of storage: the device, host RAM or the disk.

    Slots are handed out lowest first: memory is touched late, and pages written together lie together.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictable: OrderedDict[Page, None] = OrderedDict()
        self._returned: list[int] = []
        self._touched = 0

    @property
    def free(self) -> int:
        return self.capacity - self._touched + len(self._returned)

    @property
    def held(self) -> int:
        return self.capacity - self.free - len(self.evictable)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        assert self._touched < self.capacity, "the scheduler promised a page that it does not have"
        self._touched += 1
        return self._touched - 1

    def give_back(self, slot: int) -> None:
        heapq.heappush(self._returned, slot)


class PagePool:
    """The pages of all tiers, with the prefix cache's index of them and their LRU eviction."""

    def __init__(self, device_pages: int, host_pages: int, disk_pages: int) -> None:
        self.tiers = (Tier(device_pages), Tier(host_pages), Tier(disk_pages))
        self.device = self.tiers[DEVICE]
        self.index: dict[bytes, Page] = {}
        self._loose: OrderedDict[Page, None] = OrderedDict()
        self._moves: list[Move] = []

    @property
    def pinned(self) -> int:
        return self.device.held - len(self._loose)

    def allocate(self, group: int, count: int) -> list[Page]:
        """New pages on the device, held and pinned once."""
        self.make_room(count)
        return [Page(group, self.device.take()) for _ in range(count)]

    def copy(self, source: Page) -> Page:
        """A new page as from `allocate`, with the contents of a held one, which stays in whatever tier it is."""
        [page] = self.allocate(source.group, 1)
        self._moves.append(Move(source, page.slot, source.tier, source.slot, inward=True))
        return page

    def acquire(self, page: Page) -> None:
        if page.ref_count == 0:
            del self.tiers[page.tier].evictable[page]
            if page.tier == DEVICE:
                self._loose[page] = None
        page.ref_count += 1

    def release(self, page: Page, *, cache: bool) -> None:
        """Drop a reference to a page, which the caller has unpinned."""
        page.ref_count -= 1
        if page.ref_count == 0:
            self._loose.pop(page, None)
            self.tiers[page.tier].evictable[page] = None
            if page.key is None or not cache:
                self._drop(page)

    def pin(self, pages: Sequence[Page]) -> None:
        """Bring held pages to the device, and keep them there."""
        for page in pages:
            page.pins += 1
            self._loose.pop(page, None)
        absent = [page for page in pages if page.tier != DEVICE]
        self.make_room(len(absent))  # all at once if the lower tiers can take that many, for long writes and reads
        for page in absent:
            self.make_room(1)
            slot = self.device.take()
            self._moves.append(Move(page, slot, page.tier, page.slot, inward=True))
            self.tiers[page.tier].give_back(page.slot)
            page.tier, page.slot = DEVICE, slot

    def unpin(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.pins -= 1
            if page.pins == 0:
                self._loose[page] = None

    def publish(self, page: Page, key: bytes) -> None:
        """Enter a page in the prefix cache, unless a held one is there under that key.

        An evictable twin gives way, or else it would be evicted long before the pages that follow this one.
        """
        if page.key is not None:
            return
        twin = self.index.get(key)
        if twin and not twin.ref_count:
            self._drop(twin)
        if self.index.setdefault(key, page) is page:
            page.key = key

    def rename(self, page: Page, key: bytes) -> None:
        """Give an evictable page another key."""
        self._unpublish(page)
        self.publish(page, key)
        if page.key is None:
            self._drop(page)

    def touch(self, pages: Iterable[Page]) -> None:
        """These evictable pages are the last to be evicted from their tiers."""
        for page in pages:
            self.tiers[page.tier].evictable.move_to_end(page)

    def forget(self, page: Page) -> None:
        """Take a page out of the prefix cache, if it is there."""
        if page in self.tiers[page.tier].evictable:
            self._drop(page)
        self._unpublish(page)

    def take_moves(self) -> list[Move]:
        moves, self._moves = self._moves, []
        return moves

    def make_room(self, count: int) -> None:
        """Free `count` device slots, or as many as can be."""
        while self.device.free < count and (movable := self.device.evictable or self._loose):
            page = next(iter(movable))
            tier = self._lower_tier_with_room()
            if tier is None:
                if page.ref_count:
                    return
                self._drop(page)
                continue
            del movable[page]
            slot = self.tiers[tier].take()
            self._moves.append(Move(page, page.slot, tier, slot, inward=False))
            self.device.give_back(page.slot)
            page.tier, page.slot = tier, slot
            if page.ref_count == 0:
                self.tiers[tier].evictable[page] = None

    def _lower_tier_with_room(self) -> int | None:
        for tier in (HOST, DISK):
            if self.tiers[tier].free:
                return tier
        for tier in (DISK, HOST):
            if self.tiers[tier].evictable:
                self._drop(next(iter(self.tiers[tier].evictable)))
                return tier
        return None

    def _drop(self, page: Page) -> None:
        del self.tiers[page.tier].evictable[page]
        self.tiers[page.tier].give_back(page.slot)
        self._unpublish(page)

    def _unpublish(self, page: Page) -> None:
        if page.key is not None:
            del self.index[page.key]
            page.key = None
