"""The paged KV cache: its layout, RoPE fused with the write of keys and values, and page copies.

A layer's share of a page is [key or value, head, token, value]. In int8, an fp32 scale for each vector follows.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div, round_up
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.elementwise import TILE_VALUES, tiling
from tonnage.kernels.cuda.launch import Kernel, Work, power_of_two
from tonnage.kernels.cuda.numbers import to_fp8
from tonnage.kernels.interface import PagedCache
from tonnage.kernels.torch_weights import TORCH_TYPES
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.layout import BLOCK

PAGE = tl.constexpr(PAGE_TOKENS)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with this has no bits left for a fraction


@triton.jit
def _rope_cos_sin(
    rows, out, positions, lengths, frequencies, axis_starts, width, out_row, short_tokens, amplitude,
    VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    live, pair = row < tl.load(rows), tl.arange(0, COLUMNS)[None, :]
    inside = live[:, None] & (pair < width)
    table = tl.where(tl.load(lengths + row, live, 0) > short_tokens, width, 0)[:, None]
    if axis_starts is not None:
        position = tl.load(positions + tl.load(axis_starts + pair, pair < width, 0) + row[:, None], inside, 0)
    else:
        position = tl.load(positions + row, live, 0)[:, None]
    angle = position.to(tl.float32) * tl.load(frequencies + table + pair, inside, 0.0)
    tl.store(out + row[:, None] * out_row + pair, tl.cos(angle) * amplitude, inside)
    tl.store(out + row[:, None] * out_row + width + pair, tl.sin(angle) * amplitude, inside)


@triton.jit
def _store_vectors(x, pages, scales, slot, vector, live, columns, page_stride, page_scales, KV, SIZE, STORED):
    if KV == "int8":
        scale = tl.max(tl.abs(x), 1) / 127
        tl.store(
            scales + slot * page_scales + vector, scale + tl.sum(tl.where(x == x, 0.0, x), 1), live
        )  # with any NaN
        stored = ((x / tl.where(scale > 0, scale, 1.0)[:, None] + _ROUNDER).to(tl.int32, bitcast=True)).to(tl.int8)
    elif KV == "fp8_e4m3":
        stored = to_fp8(x, 3, 7, 448.0)
    elif KV == "fp8_e5m2":
        stored = to_fp8(x, 2, 15, 57344.0)
    elif KV == "fp16":
        stored = tl.where(x == x, tl.minimum(tl.maximum(x, -65504.0), 65504.0), x).to(tl.float16)
    else:
        stored = x.to(pages.dtype.element_ty)
    tl.store(
        pages + (slot * page_stride + vector * STORED)[:, None] + columns, stored, live[:, None] & (columns < SIZE)
    )


@triton.jit
def _rope_and_cache(
    queries, keys, values, cos_sin, pages, scales, span_count, spans, ranges, slots,
    queries_row, keys_row, values_row, cos_sin_row, page_stride, page_scales, max_spans,
    QUERY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, LATENT: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, KV: tl.constexpr,
    SPANS: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The second axis of the grid is queries, keys, values."""
    part = tl.program_id(1)
    source, row_stride = queries, queries_row.to(tl.int64)
    if part == 1:
        source, row_stride = keys, keys_row.to(tl.int64)
    if part == 2:
        source, row_stride = values, values_row.to(tl.int64)
    heads = tl.where(part == 0, QUERY_HEADS if PAIRS > 0 else 0, HEADS)
    index = tl.arange(0, SPANS)
    listed = index < tl.minimum(tl.load(span_count), max_spans)
    ends = tl.load(spans + 3 * index, listed, 0) + tl.load(spans + 3 * index + 1, listed, 0)
    vector_count = tl.max(ends, 0) * heads
    if tl.program_id(0) * VECTORS >= vector_count:
        return

    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    live, row, head = vector < vector_count, vector // heads, vector % heads
    columns = tl.arange(0, COLUMNS)[None, :]
    starts = (source + row * row_stride + head * SIZE)[:, None]
    x = tl.load(starts + columns, live[:, None] & (columns < SIZE), 0.0)
    if PAIRS > 0 and part < 2:
        place = columns - LATENT
        rotated = live[:, None] & (place >= 0) & (place < 2 * PAIRS)
        if INTERLEAVED:
            pair, leads, apart = place // 2, place % 2 == 0, 1
        else:
            pair, leads, apart = place % PAIRS, place < PAIRS, PAIRS
        other = tl.load(starts + columns + tl.where(leads, apart, -apart), rotated, 0.0)
        cosines = cos_sin + row[:, None] * cos_sin_row + pair
        x = x * tl.load(cosines, rotated, 1.0) + tl.where(leads, -other, other) * tl.load(cosines + PAIRS, rotated, 0.0)
        tl.debug_barrier()  # both of a pair are read before either is written
        tl.store(starts + columns, x, rotated)
    if part > 0:
        span = tl.sum((listed[None, :] & (ends[None, :] <= row[:, None])).to(tl.int32), 1)
        position = tl.load(spans + 3 * span + 2, live, 0) + row - tl.load(spans + 3 * span, live, 0)
        entry = tl.load(ranges + 3 * span, live, 0) + position // PAGE - tl.load(ranges + 3 * span + 1, live, 0)
        slot = tl.load(slots + entry, live, -1).to(tl.int64)
        in_page = ((part - 1) * HEADS + head) * PAGE + position % PAGE
        _store_vectors(x, pages, scales, slot, in_page, slot >= 0, columns, page_stride, page_scales, KV, SIZE, STORED)


@triton.jit(do_not_specialize=["inward"], do_not_specialize_on_alignment=["slots"])
def _copy_pages(pool, slots, staged, words, pool_stride, staged_stride, inward, WORDS: tl.constexpr):
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    resident = pool + tl.load(slots + tl.program_id(0)).to(tl.int64) * pool_stride + word
    outside = staged + tl.program_id(0) * staged_stride + word
    if inward != 0:
        tl.store(resident, tl.load(outside, word < words), word < words)
    else:
        tl.store(outside, tl.load(resident, word < words), word < words)


def cache_arguments(cache: PagedCache) -> dict[str, Any]:
    heads, size, latent = cache.shape
    pages = cache.pages if cache.dtype.startswith("fp8") else cache.pages.view(TORCH_TYPES[cache.dtype])
    vectors, stored = (1 if latent else 2) * heads * PAGE_TOKENS, round_up(size, BLOCK)
    scales = cache.pages[:, vectors * stored :].view(torch.float32) if cache.dtype == "int8" else None
    return {
        "pages": pages, "scales": scales, "page_stride": pages.stride(0),
        "page_scales": 0 if scales is None else scales.stride(0), "ranges": cache.ranges, "slots": cache.slots,
        "SIZE": size, "STORED": stored, "LATENT": latent, "KV": cache.dtype,
    }  # fmt: skip


def span_arguments(cache: PagedCache) -> dict[str, Any]:
    max_spans = len(cache.spans)
    tables = {"span_count": cache.span_count, "spans": cache.spans, "max_spans": max_spans}
    return tables | {"HEADS": cache.shape.heads, "SPANS": max(32, power_of_two(max_spans))}


def rope_cos_sin(
    device: Device, rows: torch.Tensor, out: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor, rope: Rope
) -> Work:
    table = [rope.frequencies, rope.long_frequencies or rope.frequencies]
    starts = [axis * positions.stride(0) for axis in rope.axes]
    arguments, grid = tiling(out[:, None, : len(rope.frequencies)], whole_rows=True)
    return Kernel(
        device, _rope_cos_sin, **arguments, rows=rows, out=out, positions=positions, lengths=lengths,
        frequencies=torch.tensor(table, dtype=torch.float32, device=device.place), out_row=out.stride(0),
        axis_starts=torch.tensor(starts, dtype=torch.int32, device=device.place) if starts else None,
        short_tokens=rope.short_tokens, amplitude=float(rope.amplitude),
    ).over(grid)  # fmt: skip


def rope_and_cache(
    device: Device,
    queries: torch.Tensor,
    keys: torch.Tensor | None,
    values: torch.Tensor | None,
    cos_sin: torch.Tensor | None,
    rope: Rope,
    cache: PagedCache,
) -> Work:
    cos_sin = cos_sin if rope.frequencies else None
    query_heads, columns = queries.shape[1] // cache.shape.size, power_of_two(cache.shape.size)
    vectors, parts = max(1, TILE_VALUES // columns), sum(part is not None for part in (queries, keys, values))
    keys = queries if keys is None else keys
    values = keys if values is None else values
    return Kernel(
        device, _rope_and_cache, warps=8, **cache_arguments(cache), **span_arguments(cache),
        queries=queries, keys=keys, values=values, cos_sin=cos_sin, queries_row=queries.stride(0),
        keys_row=keys.stride(0), values_row=values.stride(0), cos_sin_row=0 if cos_sin is None else cos_sin.stride(0),
        QUERY_HEADS=query_heads, PAIRS=len(rope.frequencies), INTERLEAVED=rope.interleaved,
        VECTORS=vectors, COLUMNS=columns,
    ).over(lambda size: (ceil_div(size.rows * query_heads, vectors), parts, 1))  # fmt: skip


class PageCopier:
    """Gathers and scatters KV pages between the pool and a staging buffer.

    Compiled once for pages whose sizes and addresses are multiples of 64 bytes, as all are.
    """

    def __init__(self, device: Device) -> None:
        words = device.allocate(64).view(torch.int32)
        self._kernel = Kernel(
            device, _copy_pages, pool=words, slots=words, staged=words, words=16, pool_stride=16, staged_stride=16,
            inward=0, WORDS=TILE_VALUES,
        )  # fmt: skip

    def copy(self, pool: torch.Tensor, slots: torch.Tensor, staged: torch.Tensor, inward: bool) -> None:
        sizes = (pool.shape[1], pool.stride(0), staged.stride(0))
        assert not any(size % 64 for size in (*sizes, pool.data_ptr(), staged.data_ptr()))
        grid = (len(slots), ceil_div(pool.shape[1], 4 * TILE_VALUES), 1)
        words = (size // 4 for size in sizes)
        self._kernel.start(grid, pool.view(torch.int32), slots, staged.view(torch.int32), *words, int(inward))
