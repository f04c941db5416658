"""Paged attention. One kernel serves prefill and decoding, with a launch and a tile for each.

A tile holds the queries of one sequence that share a key head, token by token. Where tiles are too few to fill the
chip, the keys are split among several programs, and a second kernel merges their results.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Operand, Operation, Scratch, Work, power_of_two
from tonnage.kernels.cuda.numbers import INFINITY, LOG2_E, NATIVE_FP8_ARCHITECTURE, find_owner, from_e4m3, soft_cap
from tonnage.kernels.cuda.pages import PAGE, cache_arguments, span_arguments
from tonnage.kernels.cuda.tiles import attention_tile
from tonnage.kernels.interface import PagedCache, StepSize

_LOWEST = tl.constexpr(-1e30)  # stands for the maximum of no scores, as infinities cannot be subtracted
# Keys are split until a processor has this many programs. It runs one of prefill at once, or two or three that decode.
_PROGRAMS = {False: 2, True: 6}
_MERGED_VALUES = 16384  # in a program of the second kernel: 64 registers for each thread of eight warps


@triton.jit
def _find_tile(span_count, spans, max_spans, HEADS, GROUP, DECODES, SPANS, QUERIES):
    """This program's span, or SPANS, and its tile there. The last tiles see the most keys, so they start first."""
    index = tl.arange(0, SPANS)
    rows = tl.load(spans + 3 * index + 1, index < max_spans, 0)
    own = (index < tl.load(span_count)) & (rows == 1 if DECODES else rows > 1)
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    return find_owner(tl.where(own, tl.cdiv(rows * GROUP, QUERIES), 0), number)


@triton.jit
def _load_vectors(pages, starts, scale, here, first, count, COLUMNS, KV, NATIVE_FP8):
    """[key, COLUMNS], in the type that is multiplied: the cache's own, or fp16 for bytes."""
    columns = tl.arange(0, COLUMNS)[None, :]
    x = tl.load(pages + starts[:, None] + first + columns, here[:, None] & (columns < count), 0.0)
    if KV == "int8":
        x = (x.to(tl.float32) * scale[:, None]).to(tl.float16)
    elif KV == "fp8_e4m3":
        x = from_e4m3(x, NATIVE_FP8)
    elif KV == "fp8_e5m2":
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return x


@triton.jit
def _store_or_merge(
    result, row_lse, row, head, live, out, lse, operand, sinks, out_row, lse_row, QUERY_HEADS, VALUES, DEPTH, MERGE
):  # fmt: skip
    columns = tl.arange(0, DEPTH)[None, :]
    inside = live[:, None] & (columns < VALUES)
    target, lse_target = out + (row * out_row + head * VALUES)[:, None] + columns, lse + row * lse_row + head
    if MERGE or sinks is not None:
        old = tl.load(lse_target if MERGE else sinks + head, live, 0.0)
        row_max = tl.maximum(tl.maximum(old, row_lse), _LOWEST)
        old_share, new_share = tl.exp(old - row_max), tl.exp(row_lse - row_max)
        row_sum = old_share + new_share
        result *= new_share[:, None]
        if MERGE:  # a sink's value is zero
            result += old_share[:, None] * tl.load(target, inside, 0.0)
        result /= tl.where(row_sum > 0, row_sum, 1.0)[:, None]
        row_lse = row_max + tl.log(row_sum)
        tl.debug_barrier()  # many threads read a log-sum, and one writes it
    tl.store(target, result, inside)
    tl.store(lse_target, row_lse, live)
    if operand is not None:
        places = ((row * QUERY_HEADS + head) * VALUES)[:, None] + columns
        tl.store(operand + places, result.to(operand.dtype.element_ty), inside)


@triton.jit
def _attend(
    out, lse, operand, sinks, parts, part_lse, queries, pages, scales, span_count, spans, ranges, slots, last_visible,
    out_row, lse_row, queries_row, page_stride, page_scales, max_spans, scale, window, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, LATENT: tl.constexpr,
    VALUES: tl.constexpr, KV: tl.constexpr, NATIVE_FP8: tl.constexpr, MERGE: tl.constexpr, DECODES: tl.constexpr,
    CAUSAL: tl.constexpr, SPANS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr,
    REST: tl.constexpr,
):  # fmt: skip
    span, tile = _find_tile(span_count, spans, max_spans, HEADS, GROUP, DECODES, SPANS, QUERIES)
    if span == SPANS:
        return
    first_row, rows, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    first_page, page_count = tl.load(ranges + 3 * span + 1), tl.load(ranges + 3 * span + 2)
    table = slots + (tl.load(ranges + 3 * span) - first_page)
    key_head, query = tl.program_id(0) % HEADS, tile * QUERIES + tl.arange(0, QUERIES)
    live, position = query < rows * GROUP, start + query // GROUP
    row, head = (first_row + query // GROUP).to(tl.int64), key_head * GROUP + query % GROUP

    multiplied: tl.constexpr = tl.float16 if pages.dtype.element_ty.primitive_bitwidth == 8 else pages.dtype.element_ty
    q_starts = row * queries_row + head * SIZE
    q = _load_vectors(queries, q_starts, None, live, 0, VALUES, DEPTH, "fp32", False).to(multiplied)
    if LATENT > 0:
        q_rest = _load_vectors(queries, q_starts, None, live, LATENT, SIZE - LATENT, REST, "fp32", False).to(multiplied)

    # The keys that some query of the tile sees, and this program's share of their blocks.
    low = tl.maximum(first_page * PAGE, start + tile * QUERIES // GROUP - window + 1)
    seen_rows = tl.minimum(rows, tl.cdiv((tile + 1) * QUERIES, GROUP)) if CAUSAL else rows
    if last_visible is not None:
        last = tl.load(last_visible + row, live, 0)
        seen_rows = tl.max(last, 0) + 1 - start
    high = tl.minimum((first_page + page_count) * PAGE, start + seen_rows)
    share = tl.cdiv(tl.maximum(tl.cdiv(high, KEYS) - low // KEYS, 0), tl.num_programs(1))
    first_block = low // KEYS + tl.program_id(1) * share

    row_max, row_sum = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, DEPTH), tl.float32)
    for block in range(first_block, tl.minimum(first_block + share, tl.cdiv(high, KEYS))):
        at = block * KEYS + tl.arange(0, KEYS)
        slot = tl.load(table + at // PAGE, (at >= low) & (at < high), -1)
        here, vector = slot >= 0, key_head * PAGE + at % PAGE
        starts = slot.to(tl.int64) * page_stride + vector * STORED
        key_scale, value_scale = 1.0, 1.0
        if KV == "int8":
            scale_places = scales + slot.to(tl.int64) * page_scales + vector
            key_scale = tl.load(scale_places, here, 0.0)
            if LATENT == 0:
                value_scale = tl.load(scale_places + HEADS * PAGE, here, 0.0)
        k = _load_vectors(pages, starts, key_scale, here, 0, VALUES, DEPTH, KV, NATIVE_FP8)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if LATENT > 0:
            k_rest = _load_vectors(pages, starts, key_scale, here, LATENT, SIZE - LATENT, REST, KV, NATIVE_FP8)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
            v = k
        else:
            v = _load_vectors(pages, starts, value_scale, here, HEADS * PAGE * STORED, VALUES, DEPTH, KV, NATIVE_FP8)
        scores = soft_cap(scores * scale, cap) * LOG2_E if cap is not None else scores * (scale * LOG2_E)
        if last_visible is not None:
            visible = here[None, :] & (at[None, :] <= last[:, None]) & (position[:, None] - at[None, :] < window)
            scores = tl.where(visible, scores, -INFINITY)
        elif CAUSAL:
            # Unsigned, a key from the future is older than any window. So is one that is elsewhere, placed there.
            age = position[:, None] - tl.where(here, at, 0x7FFFFFFF)[None, :]
            scores = tl.where(age.to(tl.uint32, bitcast=True) < window, scores, -INFINITY)
        else:
            scores = tl.where(here[None, :], scores, -INFINITY)

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(weights, 1)
        result = tl.dot(weights.to(multiplied), v, result * alpha[:, None], input_precision="ieee")

    result /= tl.where(row_sum > 0, row_sum, 1.0)[:, None]
    row_lse = (row_max + tl.log2(row_sum)) / LOG2_E
    if tl.num_programs(1) == 1:
        _store_or_merge(
            result, row_lse, row, head, live, out, lse, operand, sinks, out_row, lse_row,
            HEADS * GROUP, VALUES, DEPTH, MERGE,
        )  # fmt: skip
    else:
        part = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * QUERIES + tl.arange(0, QUERIES)
        columns = tl.arange(0, DEPTH)[None, :]
        tl.store(parts + part[:, None] * VALUES + columns, result, live[:, None] & (columns < VALUES))
        tl.store(part_lse + part, row_lse, live)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    splits, out, lse, operand, sinks, parts, part_lse, span_count, spans, out_row, lse_row, max_spans,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUES: tl.constexpr, MERGE: tl.constexpr, DECODES: tl.constexpr,
    SPANS: tl.constexpr, QUERIES: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    """The first axis of the grid is that of _attend. The second takes SOME of a tile's queries at a time."""
    span, tile = _find_tile(span_count, spans, max_spans, HEADS, GROUP, DECODES, SPANS, QUERIES)
    if span == SPANS:
        return
    in_tile = tl.program_id(1) * SOME + tl.arange(0, SOME)
    query = tile * QUERIES + in_tile
    live = query < tl.load(spans + 3 * span + 1) * GROUP
    row = (tl.load(spans + 3 * span) + query // GROUP).to(tl.int64)
    head = tl.program_id(0) % HEADS * GROUP + query % GROUP

    split, columns = tl.arange(0, SPLITS)[None, :], tl.arange(0, DEPTH)[None, None, :]
    part, written = (tl.program_id(0) * splits + split) * QUERIES + in_tile[:, None], live[:, None] & (split < splits)
    split_lse = tl.load(part_lse + part, written, -INFINITY)
    results = tl.load(parts + part[:, :, None] * VALUES + columns, written[:, :, None] & (columns < VALUES), 0.0)
    row_max = tl.maximum(tl.max(split_lse, 1), _LOWEST)
    shares = tl.exp(split_lse - row_max[:, None])
    row_sum = tl.sum(shares, 1)
    result = tl.sum(results * shares[:, :, None], 1) / tl.where(row_sum > 0, row_sum, 1.0)[:, None]
    _store_or_merge(
        result, row_max + tl.log(row_sum), row, head, live, out, lse, operand, sinks, out_row, lse_row,
        HEADS * GROUP, VALUES, DEPTH, MERGE,
    )  # fmt: skip


def attend(
    device: Device,
    scratch: Scratch,
    out: torch.Tensor,
    lse: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: torch.Tensor | None,
    merge: bool,
    causal: bool,
    last_visible: torch.Tensor | None,
) -> Operation:
    chip, (heads, size, latent) = device.chip, cache.shape
    group, values = queries.shape[1] // size // heads, latent or size
    rest = max(16, power_of_two(size - latent)) if latent else 0
    capacity = scratch.capacity("sums", torch.float32) // (values + 1)
    room = scratch.take("sums", torch.float32, capacity * (values + 1))

    def launch(following: Operand | None, decodes: bool) -> Work:
        tile = attention_tile(chip, 4 if cache.dtype == "fp32" else 2, values, rest, group if decodes else None)
        max_splits = min(64, _MERGED_VALUES // tile.depth) if decodes else 8
        some = min(tile.vectors, max(1, _MERGED_VALUES // 2 // (max_splits * tile.depth)))
        programs = min(chip.processors * _PROGRAMS[decodes], capacity // tile.vectors)
        shared: dict[str, Any] = span_arguments(cache) | {
            "out": out, "lse": lse, "operand": following and following.buffer, "sinks": sinks,
            "parts": room, "part_lse": room[capacity * values :],
            "out_row": out.stride(0), "lse_row": lse.stride(0),
            "GROUP": group, "VALUES": values, "MERGE": merge, "DECODES": decodes,
            "QUERIES": tile.vectors, "DEPTH": tile.depth,
        }  # fmt: skip
        attention = Kernel(
            device, _attend, warps=tile.warps, stages=tile.stages, **shared, **cache_arguments(cache),
            queries=queries, queries_row=queries.stride(0), scale=float(scale), window=min(window or 2**30, 2**30),
            cap=float(cap) if cap else None, CAUSAL=causal, KEYS=tile.outputs, REST=rest,
            last_visible=None if decodes else last_visible,  # a span's only row is its last
            NATIVE_FP8=cache.dtype == "fp8_e4m3" and chip.architecture >= NATIVE_FP8_ARCHITECTURE,
        )  # fmt: skip
        merging = Kernel(device, _merge_splits, warps=8, **shared, splits=2, SPLITS=max_splits, SOME=some)

        def run(step: StepSize) -> None:
            if tiles := heads * _max_tiles(step, group, tile.vectors, decodes):
                splits = max(1, min(max_splits, programs // tiles))
                attention.start((tiles, splits, 1))
                if splits > 1:
                    merging.start((tiles, ceil_div(min(tile.vectors, group * step.longest_span), some), 1), splits)

        return run

    return Operation(lambda _, following: [launch(following, False), launch(following, True)], gives=out)


def _max_tiles(step: StepSize, group: int, tile_queries: int, decodes: bool) -> int:
    """For each key head, in the spans of one row, or in the longer ones."""
    prefills = step.longest_span > 1
    if decodes:
        return (step.sequences - prefills) * ceil_div(group, tile_queries)
    long_spans = min(step.sequences, step.rows - step.sequences - step.longest_span + 2) if prefills else 0
    return ((step.rows - step.sequences + long_spans) * group + long_spans * (tile_queries - 1)) // tile_queries
