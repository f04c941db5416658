"""The layout of the paged KV cache.

All pages of the pool have one size. A page holds 32 tokens for a group of like layers, and a sequence has a page table
for each group, so a sliding window frees pages that full attention keeps. Most models have one group.
An encoder's prompt runs in one step, so each layer is done with its keys and values at once, and all use the same room.
Linear attention has no table: a running sequence holds its state in a fixed number of pages from the same pool.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.options import KvType
from tonnage.core.sizes import ceil_div, round_up
from tonnage.spec.mixers import Attention, LinearAttention, PagedMixer
from tonnage.spec.model import ModelSpec
from tonnage.spec.weight_layout import BLOCK, DISK_ALIGN_BYTES
from tonnage.spec.weights import FLOAT_BYTES

PAGE_TOKENS = BLOCK

KV_VALUE_BYTES: dict[str, int] = {**FLOAT_BYTES, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1}  # type: ignore[dict-item]


def pages_at_most(window: int | None, tokens: int, chunk_tokens: int) -> int:
    """The most pages that one table holds while a sequence grows to `tokens`, a chunk at a time."""
    pages = ceil_div(tokens, PAGE_TOKENS)
    if window is None:
        return pages
    return min(pages, ceil_div(window - 1, PAGE_TOKENS) + ceil_div(chunk_tokens - 1, PAGE_TOKENS) + 1)


class HeadShape(NamedTuple):
    """The shape of one token's KV cache in one layer: a key and a value of `size` for each head.

    With a `latent`, it caches only the key, and that many of the key's first values serve as the value.
    """

    heads: int
    size: int
    latent: int = 0


def head_shape(mixer: PagedMixer) -> HeadShape:
    if isinstance(mixer, Attention):
        return HeadShape(mixer.kv_heads, mixer.head_dim)
    return HeadShape(1, mixer.latent.rows, mixer.latent_norm.size)


@dataclass(frozen=True)
class CacheGroup:
    """A KV cache group: like layers that share their pages, and so one page table for each sequence."""

    window: int | None
    layers: tuple[int, ...]
    layer_bytes: int  # one layer's share of a page


@dataclass(frozen=True)
class CacheLayout:
    """The KV cache's groups, and the sizes of its pages."""

    dtype: KvType
    groups: tuple[CacheGroup, ...]
    state_head_bytes: int = 0
    state_pages: int = 0  # of one sequence; the heads of the linear layers fill them in order
    transient: bool = False  # an encoder's: its one group has room for one layer

    @cached_property
    def page_bytes(self) -> int:
        return max(self.state_head_bytes, *(len(group.layers) * group.layer_bytes for group in self.groups))

    @cached_property
    def spilled_layer_bytes(self) -> int:
        """One layer's share of a page, in the lower tiers and the staging buffers."""
        return round_up(max(group.layer_bytes for group in self.groups), DISK_ALIGN_BYTES)

    @cached_property
    def spilled_page_bytes(self) -> int:
        return max(len(group.layers) for group in self.groups) * self.spilled_layer_bytes

    @property
    def is_linear(self) -> bool:
        """Whether a sequence's pages grow in proportion to its tokens."""
        return not self.state_pages and all(group.window is None for group in self.groups)

    def pages_for(self, tokens: int, chunk_tokens: int) -> int:
        return self.state_pages + sum(pages_at_most(group.window, tokens, chunk_tokens) for group in self.groups)

    def place(self, layer: int) -> tuple[int, int]:
        """The layer's group, and its number in that."""
        if self.transient:
            return 0, 0
        return next((i, group.layers.index(layer)) for i, group in enumerate(self.groups) if layer in group.layers)

    def for_layers(self, spec: ModelSpec, layers: range) -> "CacheLayout":
        """What a rank with this share of the model holds of each page."""
        if self.transient:
            return lay_out_cache(spec, self.dtype)
        groups = tuple(
            CacheGroup(g.window, tuple(i for i in g.layers if i in layers), _layer_bytes(spec, g.layers[0], self.dtype))
            for g in self.groups
        )
        linear = [mixer for i in layers if isinstance(mixer := spec.layers[i].mixer, LinearAttention)]
        if not linear:
            return CacheLayout(self.dtype, groups)
        layout = CacheLayout(self.dtype, groups, _state_head_bytes(linear[0]))
        page_heads = layout.page_bytes // layout.state_head_bytes
        return replace(layout, state_pages=ceil_div(sum(mixer.heads for mixer in linear), page_heads))

    def bytes_by_layer(self, spec: ModelSpec, tokens: int, chunk_tokens: int) -> list[int]:
        """What each layer of a rank's share holds for one sequence."""
        mixers = (layer.mixer for layer in spec.layers)
        sizes = [m.heads * _state_head_bytes(m) if isinstance(m, LinearAttention) else 0 for m in mixers]
        for group in self.for_layers(spec, range(len(sizes))).groups:
            for layer in group.layers:
                sizes[layer] = pages_at_most(group.window, tokens, chunk_tokens) * group.layer_bytes
        return sizes


def _state_head_bytes(mixer: LinearAttention) -> int:
    """In fp32, as it sums a whole context."""
    return 4 * mixer.head_dim * round_up(mixer.head_dim, BLOCK)


def _layer_bytes(spec: ModelSpec, layer: int, dtype: KvType) -> int:
    mixer = spec.layers[layer].mixer
    return layer_page_bytes(head_shape(mixer), dtype) if isinstance(mixer, PagedMixer) else 0


def layer_page_bytes(shape: HeadShape, dtype: KvType) -> int:
    """int8 adds an fp32 scale for each key and value."""
    vector = round_up(shape.size, BLOCK) * KV_VALUE_BYTES[dtype] + (4 if dtype == "int8" else 0)
    return PAGE_TOKENS * shape.heads * (1 if shape.latent else 2) * vector


def lay_out_cache(spec: ModelSpec, dtype: KvType) -> CacheLayout:
    if not spec.causal:
        widest = max(_layer_bytes(spec, index, dtype) for index in range(len(spec.layers)))
        return CacheLayout(dtype, (CacheGroup(None, (0,), widest),), transient=True)
    kinds: dict[tuple[int | None, int], list[int]] = defaultdict(list)
    for index, mixer in enumerate(layer.mixer for layer in spec.layers):
        if size := _layer_bytes(spec, index, dtype):
            kinds[mixer.window if isinstance(mixer, Attention) else None, size].append(index)
    if not kinds:
        raise InputError("the model's config lists no layer with softmax attention, and Tonnage needs one")

    def grouped(page_bytes: int) -> CacheLayout:
        groups: list[CacheGroup] = []
        for (window, size), layers in kinds.items():
            # Dealt out in turn, so that each pipeline stage holds about as much of every group.
            count = ceil_div(len(layers), max(1, page_bytes // size))
            groups += [CacheGroup(window, tuple(layers[i::count]), size) for i in range(count)]
        return CacheLayout(dtype, tuple(groups))

    def waste(layout: CacheLayout) -> float:
        used = sum(len(group.layers) * group.layer_bytes for group in layout.groups)
        return 1 - used / (layout.page_bytes * len(layout.groups))

    # Each group is a table to keep up, so take the fewest that leave pages nearly full.
    sizes = {count * size for (_, size), layers in kinds.items() for count in range(1, len(layers) + 1)}
    best = min(map(grouped, sorted(sizes)), key=lambda layout: (max(waste(layout), 0.05), len(layout.groups)))
    return best.for_layers(spec, range(len(spec.layers)))
