"""KV offloading: moving pages between the device and the tiers behind it, and streaming them through attention.

A tier is laid out layer by layer, so one layer's share of neighbouring slots is one long run; see `SpilledLayout`.
Everything passes through a ring of staging buffers, which reader threads keep full while the kernels work. Each buffer
has its own stream.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import SpillError
from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.graph_builder import SpilledPagesNeeded, Staged
from tonnage.planner.candidate import STAGING_BUFFERS
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Failure, PageCopy, Spilled
from tonnage.runner.offload.stores import DiskStore, HostStore, Store
from tonnage.scheduler.pages import DISK, HOST, STATE_GROUP

_READERS = 4  # a disk reaches its bandwidth only with several reads in flight


@dataclass(frozen=True)
class Piece:
    """One transfer: as many pages as a staging buffer holds, in runs of (tier, first slot, place there, pages)."""

    runs: list[tuple[int, int, int, int]]
    pages: int

    @classmethod
    def of(cls, places: Sequence[tuple[int, int]]) -> "Piece":
        """From each page's tier and slot, sorted."""
        runs = []
        for (tier, shift), run in itertools.groupby(range(len(places)), lambda i: (places[i][0], places[i][1] - i)):
            indices = list(run)
            runs.append((tier, shift + indices[0], indices[0], len(indices)))
        return cls(runs, len(places))


class _Turn(NamedTuple):
    """A piece of a sequence's spilled pages, and where they belong in it. Every layer of its group takes the same."""

    piece: Piece
    first: int  # the lowest of its pages' numbers
    offsets: NDArray[np.intp]  # of each page's number from that
    num_entries: int  # the numbers from the lowest to the highest


class Tiers:
    """A rank's spilled KV pages, in host RAM and on disk."""

    def __init__(self, plan: RankPlan, backend: Backend, pool: Tensor) -> None:
        self.written_bytes = self.read_bytes = 0
        self._backend, self._pool = backend, pool
        self._shares = {number: group.shares for number, group in enumerate(plan.cache.groups)}
        self._shares[STATE_GROUP] = plan.cache.state_shares
        self._layout, self._piece_pages = plan.cache.spilled, plan.staging_pages
        self._buffer_bytes = self._piece_pages * self._layout.wide_bytes
        self._strides = {n: self._layout.stride(group.layer_bytes) for n, group in enumerate(plan.cache.groups)}
        self._strides[STATE_GROUP] = self._layout.row_bytes
        self._capacity = {HOST: plan.host_pages, DISK: plan.disk_pages}
        self._stores: dict[int, Store] = {}
        if plan.host_pages:
            self._stores[HOST] = HostStore(backend.allocate_pinned(plan.host_buffers["kv_host"]))
        if plan.disk_pages:
            self._stores[DISK] = DiskStore(plan.disk_folder)
        self._ring = backend.allocate_staged(plan.buffers["kv_staging"])
        self._streams = [backend.copy_stream() for _ in range(STAGING_BUFFERS)]
        self._table = backend.allocate_staged(plan.buffers["staged_table"])
        table = backend.view(self._table.device, "int32")
        self.staged = Staged(self._ring.device, self._layout, table[:3].reshape(1, 3), table[3:])

        self._readers = ThreadPoolExecutor(_READERS, "tonnage-spill")
        self._turns: list[list[_Turn]] = []  # by group
        self._upcoming: Iterator[tuple[Piece, SpilledPagesNeeded]] = iter(())
        self._reads: deque[tuple[int, Future[None]]] = deque()

    def move(self, moves: Mapping[int, PageCopy]) -> list[Failure]:
        """Make these copies, given in order and by their numbers."""
        lost: list[Failure] = []
        # Moves in one direction do not depend on each other, unless a later page took an earlier one's slot.
        for inward, run in itertools.groupby(moves, lambda i: moves[i].inward):
            latest = {moves[i].device_slot if inward else (moves[i].tier, moves[i].tier_slot): i for i in run}
            ordered = sorted(latest.values(), key=lambda i: (moves[i].group, moves[i].tier, moves[i].tier_slot))
            for _, alike in itertools.groupby(ordered, lambda i: (moves[i].group, moves[i].tier)):
                while some := list(itertools.islice(alike, self._piece_pages)):
                    try:
                        self._copy([moves[i] for i in some], inward)
                    except SpillError as error:
                        lost += [Failure(i, str(error)) for i in some]
        return lost

    def begin(self, tables: Sequence[Spilled], hooks: Sequence[SpilledPagesNeeded]) -> None:
        """Start reading one sequence's spilled pages, in the order in which `attend` will ask for them."""
        self._turns = [list(self._cut(table)) for table in tables]
        self._upcoming = ((turn.piece, hook) for hook in hooks for turn in self._turns[hook.group])
        for buffer in range(STAGING_BUFFERS):
            self._refill(buffer)

    def attend(self, hook: SpilledPagesNeeded) -> None:
        table = self._table.host.view(np.int32)
        for piece, first, offsets, count in self._turns[hook.group]:
            buffer, read = self._reads.popleft()
            first_place = self._first_place(buffer, hook.group)
            table[:3] = 0, first, count
            table[3 : 3 + count] = -1
            table[3:][offsets] = np.arange(first_place, first_place + piece.pages)
            self._backend.send(self._table, 0, 4 * (3 + count))
            self._finish(buffer, read)
            read.result()
            hook.merge.run(0, len(hook.merge))
            self._refill(buffer)

    def end(self) -> None:
        """After a failed pass, reads may still be on their way into the ring."""
        while self._reads:
            self._finish(*self._reads.popleft())

    def close(self) -> None:
        self._readers.shutdown()
        for store in self._stores.values():
            store.close()

    def _cut(self, spilled: Spilled) -> Iterator[_Turn]:
        for start in range(0, len(spilled), self._piece_pages):
            some = spilled[start : start + self._piece_pages]
            numbers = [number for *_, number in some]
            piece, first = Piece.of([(tier, slot) for tier, slot, _ in some]), min(numbers)
            yield _Turn(piece, first, np.array(numbers) - first, max(numbers) - first + 1)

    def _refill(self, buffer: int) -> None:
        if upcoming := next(self._upcoming, None):
            piece, hook = upcoming
            self.read_bytes += piece.pages * self._strides[hook.group]
            self._reads.append((buffer, self._start(piece, hook.group, hook.layer_in_group, buffer, inward=True)))

    def _first_place(self, buffer: int, group: int) -> int:
        """Where a buffer starts, among the ring's pages of that group."""
        return buffer * self._buffer_bytes // self._strides[group]

    def _start(self, piece: Piece, group: int, layer: int, buffer: int, *, inward: bool) -> Future[None]:
        """Copy between the tiers and a buffer, once the kernels so far are done with it."""
        stream, row_bytes = self._streams[buffer], self._layout.row_bytes
        rows = self._strides[group] // row_bytes

        def copy(tier: int, row: int, slot: int, staged_row: int, count: int) -> None:
            staged = self._ring.part(buffer * self._buffer_bytes + staged_row * row_bytes, count * row_bytes)
            store, offset = self._stores[tier], (row * self._capacity[tier] + slot) * row_bytes
            (store.read if inward else store.write)(offset, staged, stream)

        def transfer() -> None:
            for tier, slot, place, pages in piece.runs:
                if rows == 1:
                    copy(tier, layer, slot, place, pages)
                    continue
                for part, page in itertools.product(range(rows), range(pages)):
                    copy(tier, layer * rows + part, slot + page, (place + page) * rows + part, 1)

        stream.wait_for_compute()
        return self._readers.submit(transfer)

    def _finish(self, buffer: int, transfer: Future[None]) -> None:
        """Kernels from now on come after the transfer, even a failed one; so do the transfers that follow them."""
        transfer.exception()  # waits, at a fraction of the cost of concurrent.futures.wait
        self._streams[buffer].make_compute_wait()

    def _copy(self, moves: list[PageCopy], inward: bool) -> None:
        """Pages of one group and tier, a layer's share in each buffer of the ring."""
        group = moves[0].group
        shares, piece = self._shares[group], Piece.of([(move.tier, move.tier_slot) for move in moves])
        self._table.host.view(np.int32)[3 : 3 + piece.pages] = [move.device_slot for move in moves]
        self._backend.send(self._table, 0, 4 * (3 + piece.pages))

        def exchange(buffer: int, layer: int) -> None:
            resident = self._pool[:, shares[layer]]
            staged = self.staged.pages(resident.shape[1])[self._first_place(buffer, group) :][: piece.pages]
            self._backend.copy_pages(resident, self.staged.slots[: piece.pages], staged, inward=inward)

        for first_layer in range(0, len(shares), STAGING_BUFFERS):
            layers = list(enumerate(range(first_layer, min(first_layer + STAGING_BUFFERS, len(shares)))))
            transfers = []
            for buffer, layer in layers:
                if not inward:
                    exchange(buffer, layer)
                transfers.append(self._start(piece, group, layer, buffer, inward=inward))
            for buffer, transfer in enumerate(transfers):
                self._finish(buffer, transfer)
            for (buffer, layer), transfer in zip(layers, transfers, strict=True):
                transfer.result()
                if inward:
                    exchange(buffer, layer)
        if inward:
            self.read_bytes += piece.pages * len(shares) * self._strides[group]
        else:
            self.written_bytes += piece.pages * len(shares) * self._strides[group]
