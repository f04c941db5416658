"""Pinning host memory, on a made-up driver."""

import pytest

from tonnage.core.sizes import KIB
from tonnage.kernels import pinning
from tonnage.kernels.pinning import PinnedMemory, pieces

PIECE = 64 * KIB


class Driver:
    """It refuses more than a piece at once, and more than `limit_bytes` in all."""

    def __init__(self, limit_bytes):
        self.limit_bytes, self.sizes = limit_bytes, {}

    def register(self, address, size_bytes):
        if size_bytes > PIECE or sum(self.sizes.values()) + size_bytes > self.limit_bytes:
            return "out of memory"
        self.sizes[address] = size_bytes
        return None

    def covers(self, memory):
        start = memory.ctypes.data
        return any(address <= start and start + len(memory) <= address + size for address, size in self.sizes.items())


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pinning, "PIECE_BYTES", PIECE)


def test_a_large_buffer_is_pinned_in_pieces_and_no_copy_spans_two():
    driver = Driver(100 * PIECE)
    pinned = PinnedMemory(driver.register, driver.sizes.pop)
    small, large = pinned.allocate(PIECE), pinned.allocate(5 * PIECE + 100)
    assert driver.covers(small) and sum(driver.sizes.values()) == len(small) + len(large)
    for start in range(0, 3 * PIECE, 4 * KIB):
        copied = large[start : start + 2 * PIECE + 7]
        parts = [copied[piece] for piece in pieces(copied)]
        assert all(map(driver.covers, parts)) and sum(map(len, parts)) == len(copied)
    pinned.release()
    assert not driver.sizes


def test_a_tier_that_cannot_be_pinned_is_still_given_and_leaves_room_for_the_staging_buffers(caplog):
    driver = Driver(3 * PIECE)
    pinned = PinnedMemory(driver.register, driver.sizes.pop)
    before, tier, after = pinned.allocate(PIECE), pinned.allocate(5 * PIECE), pinned.allocate(PIECE)
    assert len(tier) == 5 * PIECE and list(driver.sizes) == [before.ctypes.data, after.ctypes.data]
    assert "could not pin 320 KiB of host memory (out of memory)" in caplog.text
