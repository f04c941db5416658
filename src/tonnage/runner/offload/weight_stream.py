"""Weight offloading: layers are written to the next tier once, packed, and read back through two buffers in turn."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from tonnage.kernels.interface import Backend, StagedBuffer, Tensor
from tonnage.planner.plan import RankPlan
from tonnage.runner.offload.stores import DiskStore, HostStore, Store


class WeightStream:
    """Streams a rank's offloaded layers to the device, each while the one before it runs."""

    def __init__(self, plan: RankPlan, backend: Backend) -> None:
        self.read_bytes = 0
        self._layers = plan.streamed_layers
        self._buffers = backend.allocate_staged(plan.buffers["layer_staging"])
        self._buffer_bytes = plan.buffers["layer_staging"] // 2
        self._streams = (backend.copy_stream(), backend.copy_stream())
        self._store: Store = (
            HostStore(backend.allocate_pinned(plan.streamed_bytes))
            if plan.weights_on_host
            else DiskStore(plan.disk_folder)
        )
        self._extents: list[tuple[int, int]] = []  # offset in the store and size, in the order of `_layers`
        self._reader = ThreadPoolExecutor(1, "tonnage-weights")
        self._reads: dict[int, Future[None]] = {}

    def blank_buffer(self, layer: int) -> Tensor:
        """Where the layer's weights will be whenever it runs."""
        buffer = self._buffer(self._layers.index(layer), self._buffer_bytes).device
        buffer[:] = 0
        return buffer

    def save(self, layer: int, size_bytes: int) -> None:
        """Layers are saved in order."""
        turn, offset = self._layers.index(layer), sum(size for _, size in self._extents)
        stream = self._streams[turn % 2]
        stream.wait_for_compute()
        self._store.write(offset, self._buffer(turn, size_bytes), stream)
        stream.make_compute_wait()
        self._extents.append((offset, size_bytes))

    def bring(self, layer: int) -> None:
        """Wait for the layer, and start on the next one, whose buffer the previous one has just left."""
        turn = self._layers.index(layer)
        self._request(turn)
        self._request(turn + 1)
        if self._reads.pop(turn).exception():  # it was read ahead, perhaps long ago; only a fault that lasts counts
            self._request(turn)
            self._reads.pop(turn).result()
        self._streams[turn % 2].make_compute_wait()
        self.read_bytes += self._extents[turn][1]

    def rewind(self) -> None:
        """After a pass, whole or failed: start on the next pass's first layers."""
        wait(self._reads.values())
        self._reads.clear()
        self._request(0)
        self._request(1)

    def close(self) -> None:
        self._reader.shutdown()
        self._store.close()

    def _buffer(self, turn: int, size_bytes: int) -> StagedBuffer:
        return self._buffers.part(turn % 2 * self._buffer_bytes, size_bytes)

    def _request(self, turn: int) -> None:
        if turn < len(self._layers) and turn not in self._reads:
            stream, (offset, size) = self._streams[turn % 2], self._extents[turn]
            stream.wait_for_compute()
            self._reads[turn] = self._reader.submit(self._store.read, offset, self._buffer(turn, size), stream)
