"""Where routed experts live when they are off the device: all in RAM, or on disk behind a cache in RAM.

Either way, the experts that a step chose are handed out in waves, each at a slot of one buffer.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

from tonnage.core.errors import SpillError
from tonnage.core.sizes import MIB, ceil_div, round_up
from tonnage.kernels.host_memory import populating
from tonnage.kernels.interface import HostBytes
from tonnage.runner.offload.expert_files import ExpertLayer
from tonnage.runner.offload.stores import DirectFile
from tonnage.spec.weights.layout import DISK_ALIGN_BYTES

# An expert is read in pieces by several threads. So the disk's queue is full, and yet experts arrive one after another,
# and the first are multiplied while the rest are read.
_READERS, _PIECE_BYTES = 8, 2 * MIB
# A layer may hold this many slots beyond its share of the cache, and gets them back this many at a time.
_READ_AHEAD = 8

Wave = list[tuple[int, int]]  # experts, each with its slot


class ExpertTraffic(NamedTuple):
    """Since the start. An expert is looked up once in each step that uses it."""

    read_bytes: int = 0
    lookups: int = 0
    hits: int = 0


class ExpertStore(Protocol):
    """The experts of a rank's offloaded layers."""

    @property
    def traffic(self) -> ExpertTraffic: ...

    def slots(self, layer: int) -> HostBytes:
        """[slot, bytes]"""

    def fetch(self, layer: int, experts: list[int], failed: dict[int, str]) -> Iterator[Wave]:
        """Each expert once, at a slot that holds it until the next wave is asked for; or in `failed`, with why.

        The later an expert is listed, the longer it is kept.
        """

    def close(self) -> None: ...


class ExpertsInRam:
    """The `ExpertStore` that holds every expert. An expert's number is its slot."""

    traffic = ExpertTraffic()

    def __init__(self, layers: Mapping[int, ExpertLayer], memory: HostBytes, advance: Callable[[int], None]) -> None:
        self._slots: dict[int, HostBytes] = {}
        with populating(memory):
            for index, layer in layers.items():
                size_bytes = layer.num_experts * layer.one_bytes
                self._slots[index], memory = memory[:size_bytes].reshape(layer.num_experts, -1), memory[size_bytes:]
                for expert, slot in enumerate(self._slots[index]):
                    layer.pack(expert, slot)
                advance(size_bytes)

    def slots(self, layer: int) -> HostBytes:
        return self._slots[layer]

    def fetch(self, layer: int, experts: list[int], failed: dict[int, str]) -> Iterator[Wave]:
        yield [(expert, expert) for expert in experts]

    def close(self) -> None:
        self._slots.clear()


class _Read(NamedTuple):
    expert: int
    slot: int
    pieces: list[Future[None]]


class ExpertCache:
    """The `ExpertStore` on disk, with the most recently used experts in RAM.

    Each layer has its own order of use, and about an equal share of the slots. With one order for all, a prompt's chunk
    would evict every layer's experts just before that layer ran.
    """

    def __init__(self, layers: Mapping[int, ExpertLayer], slots: HostBytes, files: Mapping[int, DirectFile]) -> None:
        """It takes the files over. Each has a layer's experts in order."""
        self._layers, self._slots, self._files = layers, slots, files
        self._held: dict[int, dict[int, int]] = {layer: {} for layer in layers}  # slots by expert, the oldest first
        self._free = list(range(len(slots)))[::-1]
        self._share = len(slots) // len(layers)
        self._readers = ThreadPoolExecutor(_READERS, "tonnage-experts")
        self._read_bytes = self._lookups = self._hits = 0

    @property
    def traffic(self) -> ExpertTraffic:
        return ExpertTraffic(self._read_bytes, self._lookups, self._hits)

    def slots(self, layer: int) -> HostBytes:
        return self._slots

    def fetch(self, layer: int, experts: list[int], failed: dict[int, str]) -> Iterator[Wave]:
        """Experts that are waiting to be multiplied are out of `_held`, so nothing evicts them."""
        held, reads = self._held[layer], deque[_Read]()
        missing = deque(expert for expert in experts if expert not in held)
        ready = [(expert, held.pop(expert)) for expert in experts if expert in held]
        self._lookups += len(experts)
        self._hits += len(ready)
        try:
            while ready or reads or missing:
                while missing and (slot := self._take_slot(layer, len(ready) + len(reads))) is not None:
                    reads.append(self._start(layer, missing.popleft(), slot))
                if not ready:
                    wait(reads[0].pieces)
                while reads and all(piece.done() for piece in reads[0].pieces):
                    self._end(layer, reads.popleft(), ready, failed)
                if wave := ready[: _READ_AHEAD if missing else None]:
                    yield wave
                    held.update(wave)
                    del ready[: len(wave)]
        finally:  # if the caller gave up, reads may still be on their way into their slots
            held.update(ready)
            for read in reads:
                wait(read.pieces)
                self._free.append(read.slot)

    def close(self) -> None:
        self._readers.shutdown()
        for file in self._files.values():
            file.close()
        del self._slots

    def _take_slot(self, layer: int, busy: int) -> int | None:
        """None if the layer must first be done with some of the slots that it is `busy` with."""
        if self._free:
            return self._free.pop()
        victim = self._held[layer]
        own = len(victim) + busy
        if own <= self._share or not victim:
            if own >= self._share + _READ_AHEAD:
                return None
            # Of equals, the layer that ran last is the one that runs again last.
            others = sorted((other for other in self._held if other != layer), key=lambda i: (i > layer, -i))
            fullest = max((self._held[other] for other in others), key=len, default=victim)
            if not victim or len(fullest) > own + 1:
                victim = fullest
        return victim.pop(next(iter(victim))) if victim else None

    def _start(self, layer: int, expert: int, slot: int) -> _Read:
        size, read = self._layers[layer].one_bytes, self._files[layer].read
        step, target = (
            round_up(ceil_div(size, ceil_div(size, _PIECE_BYTES)), DISK_ALIGN_BYTES),
            self._slots[slot, :size],
        )
        starts = range(0, size, step)
        return _Read(
            expert, slot, [self._readers.submit(read, expert * size + at, target[at:][:step]) for at in starts]
        )

    def _end(self, layer: int, read: _Read, ready: Wave, failed: dict[int, str]) -> None:
        if error := next(filter(None, (piece.exception() for piece in read.pieces)), None):
            self._free.append(read.slot)
            if not isinstance(error, SpillError):
                raise error
            failed[read.expert] = str(error)
        else:
            ready.append((read.expert, read.slot))
            self._read_bytes += self._layers[layer].one_bytes
