import errno
import os
import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.far_device import FarDevice
from tonnage.core.errors import SpillError
from tonnage.planner.candidate import STAGING_BUFFERS
from tonnage.runner.batch import PageCopy, joined_copies, spilled_pages
from tonnage.runner.offload.kv_tiers import Piece, Tiers
from tonnage.scheduler.pages import DEVICE, DISK, HOST, STATE_GROUP, PagePool
from tonnage.scheduler.sequence import PageTable
from tonnage.spec.kv_layout import CacheGroup, CacheLayout, PlacedState

DEVICE_PAGES, HOST_PAGES, DISK_PAGES, STAGING_PAGES, STRIDE = 6, 5, 20, 3, 4096
# One group has more layers than the ring has buffers, and the other's take three rows each. Neither fills its stride.
GROUPS = [CacheGroup(None, tuple(range(count)), size) for count, size in ((11, 1800), (2, 9900))]
PAGE_BYTES = 19800


class Cache:
    """A page store whose moves are really made, and what each of its pages should hold."""

    def __init__(self, folder):
        buffers = {
            "kv_staging": STAGING_BUFFERS * STAGING_PAGES * 3 * STRIDE,
            "staged_table": 4 * (3 + 40),
        }
        sizes = {"host_pages": HOST_PAGES, "disk_pages": DISK_PAGES, "staging_pages": STAGING_PAGES}
        layout = CacheLayout("bf16", tuple(GROUPS), states=(PlacedState(0, "state", 0, 128),))
        self.pool = np.zeros((DEVICE_PAGES, PAGE_BYTES), np.uint8)
        host_buffers = {"kv_host": HOST_PAGES * 11 * STRIDE}
        plan = SimpleNamespace(cache=layout, buffers=buffers, host_buffers=host_buffers, disk_folder=folder, **sizes)
        self.tiers = Tiers(plan, FarDevice(), self.pool)
        self.store = PagePool(DEVICE_PAGES, HOST_PAGES, DISK_PAGES)
        self.contents = {}
        self._bytes = np.random.default_rng(0)

    def move(self):
        """Returns the pages that were lost."""
        moves = self.store.take_moves()
        return [moves[index].page for index, *_ in self.tiers.move(dict(enumerate(map(PageCopy.of, moves))))]

    def write(self, group):
        (page,) = self.store.allocate(group, 1)
        assert not self.move()
        self.pool[page.slot] = self.contents[page] = self._bytes.integers(0, 256, PAGE_BYTES, np.uint8)
        self.store.unpin([page])
        return page


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path)
    with closing(cache.tiers):
        yield cache


class Merge:
    """Stands for attention: it notes what the staged table shows it."""

    def __init__(self, staged, layer_bytes):
        self.seen = []
        self._staged, self._pages = staged, staged.pages(layer_bytes)

    def __len__(self):
        return 1

    def run(self, first, last):
        offset, number, count = self._staged.ranges[0]
        slots = enumerate(self._staged.slots[offset : offset + count], number)
        self.seen += [(number, self._pages[slot].copy()) for number, slot in slots if slot >= 0]


def attend(cache, tables):
    hooks = [
        SimpleNamespace(group=group, layer_in_group=layer, merge=Merge(cache.tiers.staged, GROUPS[group].layer_bytes))
        for layer in range(11)
        for group in range(2)
        if layer in GROUPS[group].layers
    ]
    try:
        cache.tiers.begin(list(map(spilled_pages, tables)), hooks)
        for hook in hooks:
            cache.tiers.attend(hook)
    finally:
        cache.tiers.end()
    for hook in hooks:
        table, size = tables[hook.group], GROUPS[hook.group].layer_bytes
        spilled = {number: page for number, page in enumerate(table.pages, table.first) if page.tier != DEVICE}
        assert sorted(number for number, _ in hook.merge.seen) == list(spilled)
        for number, seen in hook.merge.seen:
            assert np.array_equal(seen[:size], cache.contents[spilled[number]].reshape(-1, size)[hook.layer_in_group])


def test_neighbouring_slots_are_one_run():
    piece = Piece.of([(HOST, 3), (HOST, 4), (DISK, 5), (DISK, 6), (DISK, 7), (DISK, 9)])
    assert piece.runs == [(HOST, 3, 0, 2), (DISK, 5, 2, 3), (DISK, 9, 5, 1)]


def test_neighbouring_copies_on_the_device_are_joined_unless_they_would_overlap():
    pairs = [(10, 0), (11, 1), (12, 2), (13, 7), (4, 6), (5, 7), (6, 8)]
    moves = [PageCopy(STATE_GROUP, target, DEVICE, source, inward=True) for target, source in pairs]
    assert joined_copies(moves) == [(10, 0, 3), (13, 7, 1), (4, 6, 2), (6, 8, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_pages_keep_their_bytes_through_any_moves(cache, seed):
    chance, store = random.Random(seed), cache.store
    held = [cache.write(index % 2) for index in range(28)]
    for turn in range(40):
        for _ in range(chance.randint(1, 3)):  # so that one list of moves takes pages out, in and out again
            wanted = chance.sample(held, chance.randint(1, DEVICE_PAGES))
            store.pin(wanted)
            store.unpin(wanted)
        assert not cache.move()
        assert all(np.array_equal(cache.pool[page.slot], cache.contents[page]) for page in held if page.tier == DEVICE)
        leaving = held.pop(chance.randrange(len(held)))
        store.publish(leaving, b"%d" % turn)
        store.release(leaving, cache=True)
        held.append(cache.write(turn % 2))


def test_a_snapshot_in_a_lower_tier_can_be_copied_twice_in_one_step(cache):
    pages = [cache.write(STATE_GROUP) for _ in range(DEVICE_PAGES + HOST_PAGES + 1)]
    sources = [next(page for page in pages if page.tier == tier) for tier in (HOST, HOST, DISK, DISK)]
    cache.store.make_room(len(sources))
    copies = [cache.store.copy(source) for source in sources]
    assert not cache.move()
    for source, copy in zip(sources, copies, strict=True):
        assert source.tier != DEVICE and np.array_equal(cache.pool[copy.slot], cache.contents[source])


def test_attention_is_shown_each_spilled_page_once_for_each_layer(cache):
    pages = [cache.write(index % 2) for index in range(30)]
    random.Random(0).shuffle(pages)
    attend(
        cache, [PageTable(first, [page for page in pages if page.group == group]) for group, first in enumerate((0, 9))]
    )
    assert cache.tiers.read_bytes == cache.tiers.written_bytes == 12 * (11 + 2 * 3) * STRIDE


def failing(*_):
    raise OSError(errno.EIO, "Input/output error")


def test_a_failed_write_loses_only_the_pages_bound_for_the_disk(cache, monkeypatch):
    pages = [cache.write(0) for _ in range(DEVICE_PAGES)]
    monkeypatch.setattr(os, "pwritev", failing)
    cache.store.allocate(0, DEVICE_PAGES)
    assert cache.move() == [page for page in pages if page.tier == DISK] == pages[HOST_PAGES:]


def test_the_ring_works_again_after_a_failed_read(cache, monkeypatch):
    tables = [PageTable(0, [cache.write(group) for _ in range(14)]) for group in range(2)]
    with monkeypatch.context() as patch, pytest.raises(SpillError, match="cannot read"):
        patch.setattr(os, "preadv", failing)
        attend(cache, tables)
    attend(cache, tables)
