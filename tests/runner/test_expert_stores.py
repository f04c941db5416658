"""The cache of experts in RAM, and the files behind it."""

import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tonnage.core.files import pack_cache
from tonnage.core.files.pack_cache import PackCache
from tonnage.core.files.pack_folder import packed_bytes
from tonnage.kernels.host_memory import allocate_host
from tonnage.runner.offload import expert_stores
from tonnage.runner.offload.expert_files import ExpertLayer, packed_files
from tonnage.runner.offload.expert_stores import ExpertCache

EXPERTS, SIZES = 40, {1: 12288, 2: 4096, 5: 12288}  # by layer


def fill(layer, expert):
    return EXPERTS * layer + expert


def cache_of(folder, count):
    layers = {i: ExpertLayer(EXPERTS, size, "", lambda e, to, i=i: to.fill(fill(i, e))) for i, size in SIZES.items()}
    slots = allocate_host(count * max(SIZES.values())).reshape(count, -1)
    return closing(ExpertCache(layers, slots, packed_files(layers, folder, None, 0, slots[0], lambda _: None)))


def hits_of(cache, experts):
    """One step, in which each layer takes these."""
    before = cache.traffic.hits
    for layer, size in SIZES.items():
        seen = []
        for wave in cache.fetch(layer, list(experts), {}):
            assert all((cache.slots(layer)[slot, :size] == fill(layer, expert)).all() for expert, slot in wave)
            seen += [expert for expert, _ in wave]
        assert sorted(seen) == sorted(experts)
    return cache.traffic.hits - before


@pytest.mark.parametrize("slots", [1, 2, 7, 30, 120])
def test_each_chosen_expert_comes_once_with_its_own_bytes(tmp_path, monkeypatch, slots):
    monkeypatch.setattr(expert_stores, "_PIECE_BYTES", 8192)
    draw = random.Random(slots)
    with cache_of(tmp_path, slots) as cache:
        for _ in range(20):
            hits_of(cache, draw.sample(range(EXPERTS), draw.choice([1, 4, 4, 25])))
            next(cache.fetch(2, draw.sample(range(EXPERTS), 9), {}))  # a caller that gives up loses no slot
        assert len(cache._free) + sum(map(len, cache._held.values())) == slots


def test_the_experts_that_were_used_last_stay(tmp_path):
    with cache_of(tmp_path, 12) as cache:
        assert [hits_of(cache, step) for step in ([0, 1], [2, 3], [0, 1], [4, 5], [0, 1], [2])] == [0, 0, 6, 0, 6, 0]
        assert cache.traffic == (7 * sum(SIZES.values()), 33, 12)


def test_a_chunk_that_takes_every_expert_still_finds_most_of_the_cache(tmp_path):
    with cache_of(tmp_path, 60) as cache:
        assert [hits_of(cache, range(EXPERTS)) for _ in range(4)][-1] >= 45


def create(cache, contents, size=10):
    return cache.create(contents, size, lambda file: file.write(b"x" * size))


def test_of_two_writers_of_a_file_the_second_takes_the_firsts(tmp_path):
    cache, writing, written = PackCache(tmp_path, {tmp_path: 1}), threading.Event(), []

    def write(file):
        written.append(file.write(b"ab"))
        writing.set()
        threading.Event().wait(0.05)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cache.create, "layer", 2, write)
        writing.wait()
        cache.make_room(1 << 60)
        with cache.create("layer", 2, write) as second, first.result():
            assert written == [2] and second.read() == b"ab" and len(os.listdir(cache.folder)) == 1


def test_what_a_killed_writer_left_is_never_read(tmp_path):
    cache = PackCache(tmp_path, {tmp_path: 1})
    create(cache, "layer").close()
    (whole,) = cache.folder.iterdir()
    whole.rename(f"{whole}.partial")
    assert cache.open("layer", 10) is None
    cache.make_room(0)
    assert not os.listdir(cache.folder)


def test_a_writer_whose_file_was_deleted_does_not_publish_the_next_writers(tmp_path):
    cache = PackCache(tmp_path, {tmp_path: 1})

    def write(file):
        file.write(b"ab")
        (partial,) = cache.folder.iterdir()
        partial.unlink()
        partial.write_bytes(bytes(2))  # as another start leaves it until it has written

    with cache.create("layer", 2, write) as file:
        assert os.pread(file.fileno(), 2, 0) == b"ab" and cache.open("layer", 2) is None


def test_a_file_that_was_cut_short_is_written_again(tmp_path):
    cache = PackCache(tmp_path, {tmp_path: 1})
    create(cache, "layer", 4).close()
    assert cache.open("layer", 10) is None
    with create(cache, "layer") as file:
        assert file.read() == b"x" * 10


def disk_of(monkeypatch, folder, size_bytes, spare_bytes=0):
    """Nothing is on it but the cache."""
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size_bytes - packed_bytes(folder)))
    monkeypatch.setattr(pack_cache, "_SPARE_BYTES", spare_bytes)


def caches_aged(folder, *days):
    """Of different checkpoints, each with a file of 10 bytes that was last opened so long ago."""
    caches = [PackCache(folder, {folder / str(index): 1}) for index in range(len(days))]
    for cache, age in zip(caches, days, strict=True):
        create(cache, "layer").close()
        os.utime(cache._path("layer"), (time.time() - age * 86400,) * 2)
    return caches


def kept(caches):
    return [cache._path("layer").exists() for cache in caches]


def test_room_is_made_from_the_oldest_files_that_nobody_has_open_and_last_from_the_checkpoints(tmp_path, monkeypatch):
    own, in_use, *_ = caches = caches_aged(tmp_path, 4, 3, 2, 1)
    (notes := own.folder / "v1-notes").write_text("not ours")
    disk_of(monkeypatch, tmp_path, 40)
    with in_use.open("layer", 10) as file:
        os.utime(file.fileno(), (0, 0))
        own.make_room(10)
        assert kept(caches) == [True, True, False, True]
        own.make_room(1000)
    assert notes.exists() and kept(caches) == [False, True, False, False]


def test_other_checkpoints_files_go_after_a_month_or_before_the_disk_is_full(tmp_path, monkeypatch):
    caches = caches_aged(tmp_path, 50, 31, 29, 1)
    disk_of(monkeypatch, tmp_path, 100, spare_bytes=50)
    caches[0].make_room(0)
    assert kept(caches) == [True, False, True, True]
    caches[0].make_room(30)
    assert kept(caches) == [True, False, False, True]
    caches[0].make_room(70)
    assert kept(caches) == [True, False, False, False]


def test_room_is_made_again_when_another_rank_has_taken_it(tmp_path, monkeypatch):
    old, stamps = caches_aged(tmp_path, 1), {tmp_path: 1}
    disk_of(monkeypatch, tmp_path, 2 * 4096 + 10)
    layers = {index: ExpertLayer(1, 4096, str(index), lambda *_: None) for index in range(2)}

    def as_another_rank(_):
        create(PackCache(tmp_path, stamps), "its layer").close()

    for file in packed_files(layers, tmp_path, stamps, 0, allocate_host(4096), as_another_rank).values():
        file.close()
    assert kept(old) == [False]
