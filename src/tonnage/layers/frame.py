"""What a layer is written against: named buffers, the step's tables, its weights, and the recording."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tonnage.kernels.interface import Backend, NormWeight, PackedMatrix, PagedCache, Recording, Tensor
from tonnage.models.rope import Rope
from tonnage.models.spec import Activation, Attention, Matrix, Norm
from tonnage.planner.plan import Plan


@dataclass(frozen=True)
class Weights:
    matrices: dict[Matrix, PackedMatrix]
    norms: dict[Norm, NormWeight]


@dataclass(frozen=True)
class Staged:
    """The staging buffers, seen as pages of one layer, and a table for one sequence over them."""

    pages: Tensor
    ranges: Tensor
    slots: Tensor


@dataclass(frozen=True)
class Memory:
    """The buffers that recordings refer to."""

    pool: Tensor  # [slot, bytes]
    step: Mapping[str, Tensor]  # see StepShape.fields
    selection: Tensor  # a count, then the rows that get logits
    staged: Staged | None


class WeightsNeeded(NamedTuple):
    """At this position in the recording, a streamed layer's weights must have arrived."""

    position: int
    layer: int


class SpilledPagesNeeded(NamedTuple):
    """At this position, attention has covered the device's pages. `merge` adds the staged ones."""

    position: int
    group: int
    layer_in_group: int
    merge: Recording


class Frame:
    def __init__(self, backend: Backend, plan: Plan, weights: Weights, memory: Memory) -> None:
        self.kernels = backend.record()
        self.weights = weights
        self.rows = memory.step["rows"]
        self.angles: dict[Rope, Tensor] = {}
        self.pauses: list[WeightsNeeded | SpilledPagesNeeded] = []
        self._backend, self._plan, self._memory = backend, plan, memory
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, width: int, rows: int | None = None) -> Tensor:
        """The plan's buffer of that name, as fp32 rows."""
        if name not in self._buffers:
            self._buffers[name] = self._backend.view(self._backend.allocate(self._plan.buffers[name]), "float32")
        shape = (rows or self._plan.step.rows, width)
        return self._buffers[name][: math.prod(shape)].reshape(shape)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        weight, scale = self.weights.matrices[matrix], self.weights.norms[norm] if norm else None
        self.kernels.linear(self.rows, out, x, weight, norm=scale, activation=activation, accumulate=accumulate)

    def cache(self, layer: int, spec: Attention) -> PagedCache:
        group, place = self._place(layer)
        size, step = self._plan.cache.groups[group].layer_bytes, self._memory.step
        pages = self._memory.pool[:, place * size : (place + 1) * size]
        tables = (step["span_count"], step["spans"], step["ranges"][group], step["slots"][group])
        return PagedCache(pages, self._plan.cache.dtype, spec.kv_heads, spec.head_dim, *tables)

    def attend(self, out: Tensor, queries: Tensor, layer: int, spec: Attention) -> None:
        """Attention over the layer's pages in every tier."""
        log_sums, cache = self.buffer("log_sums", spec.heads), self.cache(layer, spec)
        self.kernels.attend(out, log_sums, queries, cache, scale=spec.scale, window=spec.window)
        if staged := self._memory.staged:
            pages = staged.pages[:, : cache.pages.shape[1]]
            cache = replace(cache, pages=pages, spans=cache.spans[:1], ranges=staged.ranges, slots=staged.slots)
            merge = self._backend.record()
            merge.attend(out, log_sums, queries, cache, scale=spec.scale, window=spec.window, merge=True)
            self.pauses.append(SpilledPagesNeeded(len(self.kernels), *self._place(layer), merge))

    def _place(self, layer: int) -> tuple[int, int]:
        groups = self._plan.cache.groups
        return next((i, group.layers.index(layer)) for i, group in enumerate(groups) if layer in group.layers)
