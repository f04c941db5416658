"""The builder that layers record themselves with, and the host hooks at which a replay may stop."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tonnage.kernels.interface import (
    Backend,
    Expansion,
    NormWeight,
    PackedMatrix,
    PagedCache,
    PagedState,
    Program,
    Routes,
    Tensor,
    Update,
)
from tonnage.layers.peers import Peers
from tonnage.planner.plan import RankPlan
from tonnage.spec.kv_layout import SpilledLayout
from tonnage.spec.lora import LowRank
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer, BufferType
from tonnage.spec.sublayers.caches import PagedKv
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu, Moe, exchange_sections
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Matrix, Norm, Vector


class KvScales(NamedTuple):
    """What a layer's keys and values are divided by, to fit an FP8 cache."""

    keys: float = 1.0
    values: float = 1.0


@dataclass(frozen=True)
class Weights:
    """A rank's loaded weights, by their specs."""

    matrices: dict[Matrix, PackedMatrix]  # by piece
    vectors: dict[Vector, Tensor]
    scalars: dict[Vector, float]  # the vectors of one value, which a recording takes as constants
    low_ranks: dict[Matrix, LowRank]  # their matrices are among the matrices
    kv_scales: dict[int, KvScales]  # by layer, if the cache is FP8

    def norm(self, norm: Norm | None) -> NormWeight | None:
        if norm is None:
            return None
        return NormWeight(self.vectors[norm.scale], norm.eps, self.vectors[norm.bias] if norm.bias else None)


@dataclass(frozen=True)
class Staged:
    """The staging buffers of spilled pages, with a page table for one sequence."""

    ring: Tensor  # [bytes]
    layout: SpilledLayout
    ranges: Tensor
    slots: Tensor

    def pages(self, layer_bytes: int) -> Tensor:
        """The buffers as pages of one layer: [slot, bytes]."""
        return self.ring.reshape(-1, self.layout.stride(layer_bytes))[:, :layer_bytes]


@dataclass(frozen=True)
class Memory:
    """The buffers that a program reads besides weights and activations: the KV pool and the batch metadata."""

    pool: Tensor  # [slot, bytes]
    step: Mapping[str, Tensor]  # see StepShape.fields
    staged: Staged | None
    expert_exchange: Tensor = None  # [bytes], if experts are off the device


class BranchIO(NamedTuple):
    """The input and output of a residual branch.

    A branch's body reads norm(x), and updates `out`. That may be x itself, so it is written last.
    """

    x: Tensor
    norm: Norm | None
    out: Tensor
    update: Update


class ImagesNeeded(NamedTuple):
    """A host hook: here the tokens are embedded, and images' rows replace their placeholders'."""

    position: int


class DeepstackNeeded(NamedTuple):
    """A host hook: here, in a step with images, `add` adds one of the tower's further vectors to their rows."""

    position: int
    add: Program


class WeightsNeeded(NamedTuple):
    """A host hook: here a streamed layer's weights must have arrived."""

    position: int
    layer: int


class ExpertsChosen(NamedTuple):
    """A host hook: here a layer whose experts are off the device has its routes and their input in the exchange."""

    position: int
    layer: int


class ExpertsNeeded(NamedTuple):
    """A host hook: here those experts' weighted sum must have replaced their input, or the chosen ones have arrived."""

    position: int
    layer: int
    buffers: Mapping[str, Tensor]  # the layer's activations, which are free for the host to use


class SpilledPagesNeeded(NamedTuple):
    """A host hook: here attention has covered the device's pages. `merge` adds the staged ones."""

    position: int
    group: int
    layer_in_group: int
    merge: Program


class CachesWritten(NamedTuple):
    """A host hook: the layers from here on only read earlier layers' KV caches, so a pass with no result is done."""

    position: int


class Tail(NamedTuple):
    """A host hook: from here on, nothing is cached and no row affects another, so only rows with a result need run."""

    position: int


HostHook = (
    ImagesNeeded
    | DeepstackNeeded
    | WeightsNeeded
    | ExpertsChosen
    | ExpertsNeeded
    | SpilledPagesNeeded
    | CachesWritten
    | Tail
)


class ExpertExchange(NamedTuple):
    """The buffer through which a layer's rows reach experts that are off the device, on either side of the bus."""

    routes: Routes
    vectors: Tensor  # [row, value]; they come last

    @classmethod
    def within(cls, buffer: Tensor, view: Callable[[Tensor, BufferType], Tensor], moe: Moe, rows: int) -> Self:
        _, order_at, weights_at, vectors_at, _ = itertools.accumulate(exchange_sections(moe, rows), initial=0)
        choices, width = rows * moe.routing.top_k, moe.experts.down.rows
        routes = Routes(
            weights=view(buffer[weights_at:], "float32")[:choices].reshape(rows, -1),
            order=view(buffer[order_at:], "int32")[:choices],
            starts=view(buffer, "int32")[: moe.router.rows + 1],
        )
        return cls(routes, view(buffer[vectors_at:], "float32")[: rows * width].reshape(rows, width))


def by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, -1)


class GraphBuilder:
    """Records a forward pass as a `Program`. It gives layers their buffers, weights and caches, and applies LoRA."""

    def __init__(
        self, spec: ModelSpec, backend: Backend, plan: RankPlan, weights: Weights, memory: Memory, peers: Peers | None
    ) -> None:
        """`peers` is None unless the stage has several ranks."""
        self.kernels = backend.record()
        self.weights, self.peers = weights, peers
        self.rows = memory.step["rows"]
        self.cos_sin: dict[Rope, Tensor] = {}
        self.layer_inputs: Tensor = None  # [row, every layer's own input], if the model has them
        self.query_scales: Tensor = None  # [row, 1], if the model scales its queries by position
        if spec.query_scaling:
            self.query_scales = backend.view(memory.step["query_scales"], "float32")
        self.hooks: list[HostHook] = []
        self.exchanges: list[int] = []  # their positions in the program
        self._spec, self._backend, self._plan, self._memory = spec, backend, plan, memory
        self._arenas: dict[Arena, Tensor] = {}

    def buffers(self, spec: BodySpec) -> dict[str, Tensor]:
        """The activations that a mixer or an MLP declares."""
        return {name: self.tensor(buffer) for name, buffer in spec.buffers.items()}

    def tensor(self, buffer: Buffer) -> Tensor:
        """A declared buffer, at the start of its arena."""
        if buffer.arena not in self._arenas:
            self._arenas[buffer.arena] = self._backend.allocate(self._plan.buffers[buffer.arena])
        shape = (self._plan.step.rows, *buffer.shape) if buffer.per_row else buffer.shape
        return self._backend.view(self._arenas[buffer.arena], buffer.dtype)[: math.prod(shape)].reshape(shape)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        routes: Routes | None = None,
        activation: Activation | ClampedSwiglu | None = None,
        update: Update = "set",
        spends: bool = False,
        adapter_input: Tensor = None,
    ) -> None:
        """If it `spends` x, nothing reads that afterwards. `adapter_input` is x in an adapter's order of columns."""
        scale, start, low_rank = self.weights.norm(norm), 0, self.weights.low_ranks.get(matrix)
        spends = spends and len(matrix.pieces) == 1 and not low_rank
        for piece in matrix.pieces:
            weight = self.weights.matrices[piece]
            target = out if matrix.gated else out[..., start : start + piece.outputs]
            start += piece.outputs
            self.kernels.linear(
                self.rows, target, x, weight,
                routes=routes, norm=scale, activation=activation, update=update, spends=spends,
            )  # fmt: skip
            if matrix.gated:
                activation, update = None, "multiply"
        if low_rank:
            self._adapt(out, x if adapter_input is None else adapter_input, low_rank, scale)

    def norm_add(self, out: Tensor, x: Tensor, *, norm: Norm | None = None, scale: float = 1, keep: float = 0) -> None:
        self.kernels.norm_add(self.rows, out, x, norm=self.weights.norm(norm), scale=scale, keep=keep)

    def all_reduce(self, x: Tensor, *own: slice) -> None:
        """Sum x over the stage's ranks. With `own`, each gives only those runs of columns, so this gathers them."""
        if not self.peers:
            return
        communicator, graph_sizes = self.peers.communicator, self._plan.graph_sizes
        starts, stops = [0, *(run.stop for run in own)], [*(run.start for run in own), None]
        others = list(map(slice, starts, stops)) if own else []

        def collective(rows: int) -> None:
            # One rank may replay a padded graph while another, whose capture failed, does not.
            some = x[: next((size for size in graph_sizes if size >= rows), rows)]
            for columns in others:
                some[:, columns] = 0
            communicator.all_reduce(some)

        self.exchanges.append(len(self.kernels))
        self.kernels.exchange(self.rows, collective)

    def expert_exchange(self, layer: int, moe: Moe) -> ExpertExchange | None:
        """None if these experts are on the device."""
        experts = self._plan.experts
        if not (experts and layer in experts.layers and moe == self._spec.layers[layer].moe):
            return None
        return ExpertExchange.within(self._memory.expert_exchange, self._backend.view, moe, self._plan.step.rows)

    @property
    def copies_experts(self) -> bool:
        """Whether this program multiplies experts that are off the device, once the chosen ones have been copied."""
        return bool(self._plan.experts and self._plan.experts.copied)

    def cache(self, layer: int) -> PagedCache:
        """The KV cache that the layer declares: its own pages, or those of its source."""
        kv, group, place = self._place(layer)
        size, step = self._plan.cache.groups[group].layer_bytes, self._memory.step
        pages = self._memory.pool[:, place * size : (place + 1) * size]
        tables = (step["span_count"], step["spans"], step["ranges"][group], step["slots"])
        return PagedCache(pages, self._plan.cache.dtype, kv.shape, *tables)

    def state(self, layer: int, name: str) -> PagedState:
        """A recurrent state that the layer declares."""
        placed = next(state for state in self._plan.cache.states if (state.layer, state.name) == (layer, name))
        step = self._memory.step
        tables = (step["span_count"], step["spans"], step["state_slots"])
        return PagedState(self._memory.pool, placed.first_block, placed.block_bytes, *tables)

    def rope_and_cache(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, rope: Rope, layer: int
    ) -> None:
        """Rotates the queries and keys, and writes the keys and values to the layer's cache, scaled for it."""
        for x, scale in zip((keys, values), self._kv_scales(layer), strict=True):
            if x is not None and scale != 1:
                self.norm_add(x, x, scale=1 / scale)
        self.kernels.rope_and_cache(queries, keys, values, self.cos_sin.get(rope), rope, self.cache(layer))

    def attend(
        self,
        out: Tensor,
        lse: Tensor,
        queries: Tensor,
        layer: int,
        *,
        scale: float,
        cap: float | None = None,
        sinks: Tensor | None = None,
        distance_bias: Tensor | None = None,
        causal: bool = True,
        expansion: Expansion | None = None,
    ) -> None:
        """Attention over the layer's KV cache in every tier."""
        kv, group, place = self._place(layer)
        cache, tower, kv_scales = self.cache(layer), self._spec.tower, self._kv_scales(layer)
        scale *= kv_scales.keys
        # The staged pages lie before the step's rows, so `merge` has no use for this.
        last_visible = self._memory.step["last_visible"] if tower and layer in tower.bidirectional_layers else None
        self.kernels.attend(
            out,
            lse,
            queries,
            cache,
            scale=scale,
            window=kv.window,
            cap=cap,
            sinks=sinks,
            distance_bias=distance_bias,
            causal=causal,
            last_visible=last_visible,
            expansion=expansion,
        )
        if staged := self._memory.staged:
            assert distance_bias is None, "only encoders have one, and they do not spill"
            pages = staged.pages(cache.pages.shape[1])
            cache = replace(cache, pages=pages, spans=cache.spans[:1], ranges=staged.ranges, slots=staged.slots)
            merge = self._backend.record()
            merge.attend(out, lse, queries, cache, scale=scale, window=kv.window, cap=cap, merge=True)
            self.hooks.append(SpilledPagesNeeded(len(self.kernels), group, place, merge))
        if kv_scales.values != 1:
            self.norm_add(out, out, scale=kv_scales.values)

    def _kv_scales(self, layer: int) -> KvScales:
        source = self._place(layer)[0].source
        return self.weights.kv_scales.get(layer if source is None else source, KvScales())

    def _place(self, layer: int) -> tuple[PagedKv, int, int]:
        """The layer's declaration, the group whose pages it reads, and the number of its share of them."""
        kv = self._spec.layers[layer].kv_cache
        assert kv, "the layer declares no KV cache"
        group, place = self._plan.cache.place(layer if kv.source is None else kv.source)
        return kv, group, place

    def add_deepstack(self, x: Tensor, features: Tensor) -> None:
        """x += features, only in a step with images"""
        add = self._backend.record()
        add.norm_add(self.rows, x, features, keep=1)
        self.hooks.append(DeepstackNeeded(len(self.kernels), add))

    def _adapt(self, out: Tensor, x: Tensor, low_rank: LowRank, norm: NormWeight | None) -> None:
        """out += B A norm(x), in each row that has an adapter"""
        step, matrices = self._memory.step, self.weights.matrices
        routes = Routes(None, step["adapter_order"], step["adapter_starts"])
        low, start = self.tensor(low_rank.buffer), 0
        self.kernels.linear(self.rows, low, x, matrices[low_rank.down], routes=routes, norm=norm)
        for index, up in enumerate(low_rank.ups):
            target = by_head(out, 1)[..., start : start + up.rows]
            start += up.rows
            source = low[..., index * up.columns : (index + 1) * up.columns]
            self.kernels.linear(self.rows, target, source, matrices[up], routes=routes, update="add")
