"""The sizes of a model's routed experts, and of the buffers that they need when they are off the device."""

from collections.abc import Iterable

from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.buffers import Arena
from tonnage.spec.sublayers.mlps import exchange_sections, expert_bytes
from tonnage.spec.weights.layout import bundle_bytes


class ExpertSizes:
    """The routed experts of a tensor-parallel shard. Each mapping has the layers that have any."""

    def __init__(self, spec: ModelSpec) -> None:
        self.moes = {index: layer.moe for index, layer in enumerate(spec.layers) if layer.moe}
        self.dense_bytes = {index: bundle_bytes(spec.layers[index].dense_weights, spec.dtype) for index in self.moes}
        self.one_bytes = {index: expert_bytes(moe, spec.dtype) for index, moe in self.moes.items()}
        self._grouped_bytes = {index: bundle_bytes(moe.expert_matrices, spec.dtype) for index, moe in self.moes.items()}

    def count(self, layers: Iterable[int]) -> int:
        return sum(self.moes[layer].router.rows for layer in layers)

    def size_bytes(self, layers: Iterable[int]) -> int:
        return sum(self.moes[layer].router.rows * self.one_bytes[layer] for layer in layers)

    def slot_bytes(self, layers: Iterable[int]) -> int:
        """A cache's slot holds an expert of any of these layers."""
        return max((self.one_bytes[layer] for layer in layers), default=0)

    def min_slots(self, layers: Iterable[int]) -> int:
        """One token's experts in one layer; and two, so that one is read while another is multiplied."""
        return max((max(2, self.moes[layer].routing.top_k) for layer in layers), default=0)

    def staging_bytes(self, layers: Iterable[int]) -> int:
        """Where the device multiplies them, it has room for one layer's."""
        return max((self._grouped_bytes[layer] for layer in layers), default=0)

    def exchange_bytes(self, rows: int) -> int:
        return max(sum(exchange_sections(moe, rows)) for moe in self.moes.values())

    def arena_bytes(self, rows: int) -> dict[str, int]:
        """The activations of a CPU that multiplies them behind a GPU."""
        buffers = [moe.buffers[name] for moe in self.moes.values() for name in ("intermediate", "expert_out")]
        sizes: dict[Arena, int] = {}
        for buffer in buffers:
            sizes[buffer.arena] = max(sizes.get(buffer.arena, 0), rows * buffer.size_bytes)
        return {str(arena): size for arena, size in sizes.items()}
