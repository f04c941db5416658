"""The layout of the paged KV cache.

All pages of the pool have one size. A page holds 32 tokens for a group of like layers, and a sequence has a page table
for each group, so a sliding window frees pages that full attention keeps. Most models have one group.
An encoder's prompt runs in one step, so each layer is done with its keys and values at once, and all use the same room.
A recurrent state has no table: a running sequence holds it in a fixed number of pages from the same pool, and
each snapshot of it takes as many.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.options import KvType
from tonnage.core.sizes import ceil_div, round_up
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.caches import HeadShape, RecurrentState
from tonnage.spec.weights.layout import BLOCK, DISK_ALIGN_BYTES
from tonnage.spec.weights.tensors import FLOAT_BYTES

PAGE_TOKENS = BLOCK
_NEGLIGIBLE_WASTE = 0.05
_STATE_ALIGN_BYTES = 128  # of a state's blocks, as of a layer's share of a page

KV_VALUE_BYTES: dict[str, int] = {**FLOAT_BYTES, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1}  # type: ignore[dict-item]


def pages_at_most(window: int | None, tokens: int, chunk_tokens: int) -> int:
    """The most pages that one table holds while a sequence grows to `tokens`, a chunk at a time."""
    pages = ceil_div(tokens, PAGE_TOKENS)
    if window is None:
        return pages
    return min(pages, ceil_div(window - 1, PAGE_TOKENS) + ceil_div(chunk_tokens - 1, PAGE_TOKENS) + 1)


@dataclass(frozen=True)
class CacheGroup:
    """A KV cache group: like layers that share their pages, and so one page table for each sequence."""

    window: int | None
    layers: tuple[int, ...]
    layer_bytes: int  # one layer's share of a page

    @property
    def shares(self) -> list[slice]:
        """Each layer's bytes in a page."""
        return [slice(place * self.layer_bytes, (place + 1) * self.layer_bytes) for place in range(len(self.layers))]


class SpilledLayout(NamedTuple):
    """The layout of pages in the lower tiers, which are made of rows with `row_bytes` for each slot.

    A layer's share of a page takes one row. One that is too large for that takes several, `wide_bytes` in all.
    """

    row_bytes: int
    wide_bytes: int  # also a page's room in a staging buffer
    page_bytes: int  # of all rows

    def stride(self, layer_bytes: int) -> int:
        return self.row_bytes if layer_bytes <= self.row_bytes else self.wide_bytes


class PlacedState(NamedTuple):
    """Where one recurrent state of one layer lies in a sequence's state pages. See `PagedState`."""

    layer: int
    name: str
    first_block: int
    block_bytes: int


@dataclass(frozen=True)
class CacheLayout:
    """The KV cache's groups, and the sizes of its pages."""

    dtype: KvType
    groups: tuple[CacheGroup, ...]
    states: tuple[PlacedState, ...] = ()
    state_pages: int = 0  # of one sequence
    state_page_bytes: int = 0  # the least that a page must have for the states
    transient: bool = False  # an encoder's: its one group has room for one layer

    @cached_property
    def page_bytes(self) -> int:
        return max(self.state_page_bytes, *(len(group.layers) * group.layer_bytes for group in self.groups))

    @cached_property
    def spilled(self) -> SpilledLayout:
        """Rows as large as the largest layer, unless smaller ones take less room."""
        sizes = sorted({round_up(group.layer_bytes, DISK_ALIGN_BYTES) for group in self.groups}, reverse=True)

        def with_rows(row_bytes: int) -> SpilledLayout:
            layout = SpilledLayout(row_bytes, round_up(sizes[0], row_bytes), 0)
            state_bytes = round_up(self.page_bytes, row_bytes) if self.states else 0
            group_bytes = (len(group.layers) * layout.stride(group.layer_bytes) for group in self.groups)
            return layout._replace(page_bytes=max(state_bytes, *group_bytes))

        return min(map(with_rows, sizes), key=lambda layout: layout.page_bytes)

    @cached_property
    def state_shares(self) -> list[slice]:
        """The parts in which a snapshot's page goes to a lower tier, each in one row."""
        size = self.spilled.row_bytes
        starts = range(0, self.page_bytes if self.states else 0, size)
        return [slice(start, min(start + size, self.page_bytes)) for start in starts]

    @property
    def is_linear(self) -> bool:
        """Whether a sequence's pages grow in proportion to its tokens."""
        return not self.state_pages and all(group.window is None for group in self.groups)

    def pages_for(self, tokens: int, chunk_tokens: int) -> int:
        return self.state_pages + sum(pages_at_most(group.window, tokens, chunk_tokens) for group in self.groups)

    @property
    def snapshot_pages(self) -> int:
        """Room for a sequence's copies of its state: at the end of its prompt, at its latest page, and for drafts.

        It runs without them, so a plan gives them only memory that is left over.
        """
        return 3 * self.state_pages

    def place(self, layer: int) -> tuple[int, int]:
        """The group of a layer that stores keys and values, and its number in that."""
        if self.transient:
            return 0, 0
        return next((i, group.layers.index(layer)) for i, group in enumerate(self.groups) if layer in group.layers)

    def for_layers(self, spec: ModelSpec, layers: range) -> "CacheLayout":
        """What a rank with this share of the model holds of each page."""
        if self.transient:
            return lay_out_cache(spec, self.dtype)
        groups = []
        for group in self.groups:
            layer_bytes = _page_shares(spec, group.layers[0], self.dtype).get(group.window, 0)
            groups.append(CacheGroup(group.window, tuple(i for i in group.layers if i in layers), layer_bytes))
        layout = CacheLayout(self.dtype, tuple(groups))
        states = _declared_states(spec, layers)
        if not states:
            return layout
        block_bytes = max(state.block_bytes for _, _, state in states)
        page_bytes = max(layout.page_bytes, block_bytes)
        if not layout.page_bytes:
            # All stages have equally many pages, so one without KV makes its own large enough to need no more.
            total_bytes = sum(state.blocks * state.block_bytes for _, _, state in states)
            page_bytes = round_up(ceil_div(total_bytes, self.state_pages), block_bytes)
        placed, pages = _place_states(states, page_bytes)
        return replace(layout, states=placed, state_pages=pages, state_page_bytes=page_bytes)

    def bytes_by_layer(self, spec: ModelSpec, tokens: int, chunk_tokens: int) -> list[int]:
        """What each layer of a rank's share holds for one sequence."""
        sizes = [sum(state.blocks * state.block_bytes for state in layer.states.values()) for layer in spec.layers]
        for group in self.for_layers(spec, range(len(sizes))).groups:
            for layer in group.layers:
                sizes[layer] += pages_at_most(group.window, tokens, chunk_tokens) * group.layer_bytes
        return sizes


def _declared_states(spec: ModelSpec, layers: range) -> list[tuple[int, str, RecurrentState]]:
    """With each one's layer and name, and with its blocks aligned."""
    return [
        (index, name, RecurrentState(state.blocks, round_up(state.block_bytes, _STATE_ALIGN_BYTES)))
        for index in layers
        for name, state in spec.layers[index].states.items()
    ]


def _place_states(
    states: list[tuple[int, str, RecurrentState]], page_bytes: int
) -> tuple[tuple[PlacedState, ...], int]:
    """Fill pages with the states, the largest blocks first. Also returns the number of pages."""
    placed = []
    page = used_bytes = 0
    for layer, name, (blocks, block_bytes) in sorted(states, key=lambda each: -each[2].block_bytes):
        page_blocks = page_bytes // block_bytes
        first = page * page_blocks + min(page_blocks, ceil_div(used_bytes, block_bytes))
        placed.append(PlacedState(layer, name, first, block_bytes))
        page, last = divmod(first + blocks - 1, page_blocks)
        used_bytes = (last + 1) * block_bytes
    return tuple(placed), page + 1


def _page_shares(spec: ModelSpec, layer: int, dtype: KvType) -> dict[int | None, int]:
    """The layer's bytes in a page, by window. Side caches have none, so with them a sliding layer is in two groups."""
    kv = spec.layers[layer].kv_cache
    if not kv or kv.source is not None:
        return {}
    shares = {kv.window: layer_page_bytes(kv.shape, dtype)}
    if spec.side_values:
        shares[None] = shares.get(None, 0) + math.ceil(PAGE_TOKENS * spec.side_values) * KV_VALUE_BYTES[dtype]
    return shares


def layer_page_bytes(shape: HeadShape, dtype: KvType) -> int:
    """int8 adds an fp32 scale for each key and value."""
    vector = round_up(shape.size, BLOCK) * KV_VALUE_BYTES[dtype] + (4 if dtype == "int8" else 0)
    return PAGE_TOKENS * shape.heads * (1 if shape.latent else 2) * vector


def lay_out_cache(spec: ModelSpec, dtype: KvType) -> CacheLayout:
    if not spec.causal:
        widest = max(size for index in range(len(spec.layers)) for size in _page_shares(spec, index, dtype).values())
        return CacheLayout(dtype, (CacheGroup(None, (0,), widest),), transient=True)
    kinds: dict[tuple[int | None, int], list[int]] = defaultdict(list)
    for index in range(len(spec.layers)):
        for window, size in _page_shares(spec, index, dtype).items():
            kinds[window, size].append(index)
    if not kinds:
        raise InputError("the model's config lists no layer with softmax attention, and Tonnage needs one")

    def grouped(page_bytes: int) -> CacheLayout:
        groups: list[CacheGroup] = []
        for (window, size), layers in kinds.items():
            # Dealt out in turn, so that each pipeline stage holds about as much of every group.
            count = ceil_div(len(layers), max(1, page_bytes // size))
            groups += [CacheGroup(window, tuple(layers[i::count]), size) for i in range(count)]
        return CacheLayout(dtype, tuple(groups))

    def waste(layout: CacheLayout, tokens: int) -> float:
        """The share of a sequence's pages that is empty. A little counts as none."""
        pages = [pages_at_most(group.window, tokens, 1) for group in layout.groups]
        used = sum(n * len(group.layers) * group.layer_bytes for n, group in zip(pages, layout.groups, strict=True))
        return max(_NEGLIGIBLE_WASTE, 1 - used / (layout.page_bytes * sum(pages)))

    def cost(layout: CacheLayout) -> tuple[float, float, int]:
        """The whole context comes first, as it decides what fits. Each group is a page table to keep up."""
        return waste(layout, spec.max_context), waste(layout, 1), len(layout.groups)

    sizes = {count * size for (_, size), layers in kinds.items() for count in range(1, len(layers) + 1)}
    return min(map(grouped, sorted(sizes)), key=cost).for_layers(spec, range(len(spec.layers)))
