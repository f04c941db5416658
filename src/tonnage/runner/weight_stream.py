"""Layers that live on disk. They are written there once, packed, and read back through two buffers in turn."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from tonnage.kernels.interface import Backend, Tensor
from tonnage.planner.plan import RankPlan
from tonnage.runner.spill_file import SpillFile


class WeightStream:
    def __init__(self, plan: RankPlan, backend: Backend) -> None:
        self.read_bytes = 0
        self._backend = backend
        self._layers = plan.streamed_layers
        self._buffers = backend.mirror(plan.buffers["layer_staging"])
        self._buffer_bytes = plan.buffers["layer_staging"] // 2
        self._file = SpillFile(plan.disk_folder)
        self._extents: list[tuple[int, int]] = []  # offset in the file and size, in the order of `_layers`
        self._reader = ThreadPoolExecutor(1, "tonnage-weights")
        self._reads: dict[int, Future[None]] = {}

    def blank_buffer(self, layer: int) -> Tensor:
        """Where the layer's weights will be whenever it runs."""
        start = self._start(self._layers.index(layer))
        buffer = self._buffers.device[start : start + self._buffer_bytes]
        buffer[:] = 0
        return buffer

    def save(self, layer: int, size_bytes: int) -> None:
        """Layers are saved in order."""
        start, offset = self._start(self._layers.index(layer)), sum(size for _, size in self._extents)
        self._backend.fetch(self._buffers, start, start + size_bytes)
        self._file.write(offset, self._buffers.host[start : start + size_bytes])
        self._extents.append((offset, size_bytes))

    def bring(self, layer: int) -> None:
        """Wait for the layer, and start on the next one, whose buffer the previous one has just left."""
        turn = self._layers.index(layer)
        self._request(turn)
        self._request(turn + 1)
        if self._reads.pop(turn).exception():  # it was read ahead, perhaps long ago; only a fault that lasts counts
            self._request(turn)
            self._reads.pop(turn).result()
        start, size = self._start(turn), self._extents[turn][1]
        self._backend.send(self._buffers, start, start + size)
        self.read_bytes += size

    def rewind(self) -> None:
        """After a pass, whole or failed: start on the next pass's first layers."""
        wait(self._reads.values())
        self._reads.clear()
        self._request(0)
        self._request(1)

    def close(self) -> None:
        self._reader.shutdown()
        self._file.close()

    def _start(self, turn: int) -> int:
        return turn % 2 * self._buffer_bytes

    def _request(self, turn: int) -> None:
        if turn < len(self._layers) and turn not in self._reads:
            start, (offset, size) = self._start(turn), self._extents[turn]
            self._reads[turn] = self._reader.submit(self._file.read, offset, self._buffers.host[start : start + size])
