"""The kernels of paged attention. One serves prefill and decoding, and a second merges the results of split keys.

A tile holds the queries of one sequence that share a key head, token by token. In its BY_PAGE form, the kernel reads
one slot a page, and prefill first takes the blocks of keys that need no mask. The other form masks every block.
"""

import triton
import triton.language as tl

from tonnage.kernels.cuda.attention.pages import PAGE
from tonnage.kernels.cuda.numbers import INFINITY, LOG2_E, find_owner, from_e4m3, soft_cap

_LOWEST = tl.constexpr(-1e30)  # stands for the maximum of no scores, as infinities cannot be subtracted
_SLOTS_AT_ONCE = tl.constexpr(512)


@triton.jit
def _find_tile(span_count, spans, max_spans, short_rows, HEADS, GROUP, DECODES, SPANS, QUERIES):
    """This program's span, or SPANS, and its tile there. The last tiles see the most keys, so they start first."""
    index = tl.arange(0, SPANS)
    rows = tl.load(spans + 3 * index + 1, index < max_spans, 0)
    own = (index < tl.load(span_count)) & (rows <= short_rows if DECODES else rows > short_rows)
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    return find_owner(tl.where(own, tl.cdiv(rows * GROUP, QUERIES), 0), number)


@triton.jit
def _seen_keys(span, tile, spans, ranges, last_visible, window, GROUP, CAUSAL, QUERIES):
    """The positions that some query of the tile sees, and those that all of them see: each a start and an end."""
    rows, start = tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    first_page, page_count = tl.load(ranges + 3 * span + 1), tl.load(ranges + 3 * span + 2)
    first, end_row = start + tile * QUERIES // GROUP, tl.minimum(rows, tl.cdiv((tile + 1) * QUERIES, GROUP))
    end = start + (end_row if CAUSAL else tl.minimum(rows, end_row + window - 1))
    if last_visible is not None:  # the last row sees furthest
        end = tl.load(last_visible + tl.load(spans + 3 * span) + end_row - 1) + 1
    low, high = tl.maximum(first_page * PAGE, first - window + 1), tl.minimum((first_page + page_count) * PAGE, end)
    return low, high, tl.maximum(low, start + end_row - window), tl.minimum(high, first + (1 if CAUSAL else window))


@triton.jit
def _split(low, high, max_splits, KEYS, MIN_KEYS):
    """The blocks of keys in each split, and the number of splits. Without MIN_KEYS, it is always `max_splits`."""
    blocks = tl.maximum(tl.cdiv(high, KEYS) - low // KEYS, 0)
    share, splits = tl.cdiv(blocks, max_splits), max_splits
    if MIN_KEYS > 0:
        share = tl.maximum(share, MIN_KEYS // KEYS)
        splits = tl.maximum(tl.cdiv(blocks, share), 1)
    return share, splits


@triton.jit
def _are_resident(table, first_page, end_page):
    lowest = tl.zeros((_SLOTS_AT_ONCE,), tl.int32)
    for first in range(first_page, end_page, _SLOTS_AT_ONCE):
        page = first + tl.arange(0, _SLOTS_AT_ONCE)
        lowest = tl.minimum(lowest, tl.load(table + page, page < end_page, 0))
    return tl.min(lowest, 0) >= 0


@triton.jit
def _load_vectors(pages, starts, scale, here, first, COUNT, COLUMNS, KV, NATIVE_FP8):
    """[key, COLUMNS], in the type that is multiplied: the cache's own, or fp16 for bytes. `here` may be None."""
    columns = tl.arange(0, COLUMNS)[None, :]
    places = pages + starts[:, None] + first + columns
    if COUNT < COLUMNS:
        x = tl.load(places, columns < COUNT if here is None else here[:, None] & (columns < COUNT), 0.0)
    else:
        x = tl.load(places) if here is None else tl.load(places, here[:, None], 0.0)
    if KV == "int8":
        x = (x.to(tl.float32) * scale[:, None]).to(tl.float16)
    elif KV == "fp8_e4m3":
        x = from_e4m3(x, NATIVE_FP8)
    elif KV == "fp8_e5m2":
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return x


@triton.jit
def _take_block(
    result, row_max, row_sum, block, q, q_rest, position, last, low, high, key_head, table, pages, scales,
    page_stride, page_scales, scale, window, cap, distance_bias, head,
    HEADS, SIZE, STORED, LATENT, VALUES, KV, NATIVE_FP8, CAUSAL, KEYS, DEPTH, REST, DISTANCES, BY_PAGE, MASKED,
):  # fmt: skip
    """Adds a block of keys to the running softmax. Unless it is MASKED, all of them are resident, and seen by all."""
    key = tl.arange(0, KEYS)
    at = block * KEYS + key
    if BY_PAGE:
        slot = tl.zeros((KEYS,), tl.int32)
        for index in tl.static_range((KEYS + PAGE - 1) // PAGE):
            page = block * KEYS // PAGE + index
            one = tl.load(table + page, (page >= low // PAGE) & (page * PAGE < high), -1)
            slot = tl.where(key >= index * PAGE, one, slot)
        here = (slot >= 0) & (at >= low) & (at < high) if MASKED else None
    else:
        slot = tl.load(table + at // PAGE, (at >= low) & (at < high), -1)
        here = slot >= 0
    vector = key_head * PAGE + (key if KEYS >= PAGE else at) % PAGE
    starts = slot.to(tl.int64) * page_stride + vector * STORED
    key_scale, value_scale = 1.0, 1.0
    if KV == "int8":
        scale_places, scaled = scales + slot.to(tl.int64) * page_scales + vector, here if MASKED else key >= 0
        key_scale = tl.load(scale_places, scaled, 0.0)
        if LATENT == 0:
            value_scale = tl.load(scale_places + HEADS * PAGE, scaled, 0.0)
    k = _load_vectors(pages, starts, key_scale, here, 0, VALUES, DEPTH, KV, NATIVE_FP8)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if LATENT > 0:
        k_rest = _load_vectors(pages, starts, key_scale, here, LATENT, SIZE - LATENT, REST, KV, NATIVE_FP8)
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        v = k
    else:
        v = _load_vectors(pages, starts, value_scale, here, HEADS * PAGE * STORED, VALUES, DEPTH, KV, NATIVE_FP8)
    factor = scale * LOG2_E
    if cap is not None:
        scores, factor = soft_cap(scores * scale, cap), LOG2_E
    if distance_bias is not None:
        distance = tl.minimum(tl.maximum(DISTANCES // 2 + at[None, :] - position[:, None], 0), DISTANCES - 1)
        scores += tl.load(distance_bias + head[:, None] * DISTANCES + distance) * (LOG2_E / factor)
    if MASKED and last is not None:
        visible = here[None, :] & (at[None, :] <= last[:, None]) & (position[:, None] - at[None, :] < window)
        scores = tl.where(visible, scores, -INFINITY)
    elif MASKED and CAUSAL:
        # Unsigned, a key from the future is older than any window. So is one that is elsewhere, placed there.
        age = position[:, None] - tl.where(here, at, 0x7FFFFFFF)[None, :]
        scores = tl.where(age.to(tl.uint32, bitcast=True) < window, scores, -INFINITY)
    elif MASKED:
        scores = tl.where(here[None, :] & (tl.abs(position[:, None] - at[None, :]) < window), scores, -INFINITY)

    new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
    weights, alpha = tl.exp2(scores * factor - new_max[:, None]), tl.exp2(row_max - new_max)
    result = tl.dot(weights.to(v.dtype), v, result * alpha[:, None], input_precision="ieee")
    return result, new_max, row_sum * alpha + tl.sum(weights, 1)


@triton.jit
def _store_or_merge(
    result, row_lse, row, head, live, out, lse, operand, sinks, out_row, lse_row,
    QUERY_HEADS, VALUES, DEPTH, MERGE, STORES,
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
    if STORES:
        tl.store(target, result, inside)
    tl.store(lse_target, row_lse, live)
    if operand is not None:
        places = ((row * QUERY_HEADS + head) * VALUES)[:, None] + columns
        tl.store(operand + places, result.to(operand.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["short_rows"])
def attend_tiles(
    short_rows, out, lse, operand, sinks, parts, part_lse, queries, pages, scales, span_count, spans, ranges, slots,
    last_visible, out_row, lse_row, queries_row, page_stride, page_scales, max_spans, scale, window, cap, distance_bias,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, LATENT: tl.constexpr,
    VALUES: tl.constexpr, KV: tl.constexpr, NATIVE_FP8: tl.constexpr, MERGE: tl.constexpr, STORES: tl.constexpr,
    DECODES: tl.constexpr, CAUSAL: tl.constexpr, SPANS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    MIN_KEYS: tl.constexpr, DEPTH: tl.constexpr, REST: tl.constexpr, DISTANCES: tl.constexpr, BY_PAGE: tl.constexpr,
):  # fmt: skip
    """The first axis of the grid is tiles and key heads. The second is the most splits that a tile may take.

    If it DECODES, it takes the spans of up to `short_rows`, and otherwise the longer ones.
    """
    span, tile = _find_tile(span_count, spans, max_spans, short_rows, HEADS, GROUP, DECODES, SPANS, QUERIES)
    if span == SPANS:
        return
    first_row, rows, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    table = slots + (tl.load(ranges + 3 * span) - tl.load(ranges + 3 * span + 1))
    low, high, all_low, all_high = _seen_keys(span, tile, spans, ranges, last_visible, window, GROUP, CAUSAL, QUERIES)
    share, splits = _split(low, high, tl.num_programs(1), KEYS, MIN_KEYS)
    if tl.program_id(1) >= splits:
        return
    key_head, query = tl.program_id(0) % HEADS, tile * QUERIES + tl.arange(0, QUERIES)
    live, position = query < rows * GROUP, start + query // GROUP
    row, head = (first_row + query // GROUP).to(tl.int64), key_head * GROUP + query % GROUP
    last = tl.load(last_visible + row, live, 0) if last_visible is not None else None

    multiplied: tl.constexpr = tl.float16 if pages.dtype.element_ty.primitive_bitwidth == 8 else pages.dtype.element_ty
    q_starts = row * queries_row + head * SIZE
    q = _load_vectors(queries, q_starts, None, live, 0, VALUES, DEPTH, "fp32", False).to(multiplied)
    q_rest = q
    if LATENT > 0:
        q_rest = _load_vectors(queries, q_starts, None, live, LATENT, SIZE - LATENT, REST, "fp32", False).to(multiplied)

    first_block = low // KEYS + tl.program_id(1) * share
    end_block = tl.minimum(first_block + share, tl.cdiv(high, KEYS))
    row_max, row_sum = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, DEPTH), tl.float32)
    first_unmasked, unmasked = end_block, 0
    if BY_PAGE and not DECODES:  # masks take half of a block's instructions
        first_unmasked = tl.maximum(first_block, tl.cdiv(all_low, KEYS))
        unmasked = tl.maximum(tl.minimum(end_block, all_high // KEYS) - first_unmasked, 0)
        end_page = tl.where(unmasked > 0, tl.cdiv((first_unmasked + unmasked) * KEYS, PAGE), 0)
        unmasked = tl.where(_are_resident(table, first_unmasked * KEYS // PAGE, end_page), unmasked, 0)
        for block in range(first_unmasked, first_unmasked + unmasked):
            result, row_max, row_sum = _take_block(
                result, row_max, row_sum, block, q, q_rest, position, last, low, high, key_head, table, pages, scales,
                page_stride, page_scales, scale, window, cap, distance_bias, head,
                HEADS, SIZE, STORED, LATENT, VALUES, KV, NATIVE_FP8, CAUSAL, KEYS, DEPTH, REST, DISTANCES, BY_PAGE,
                False,
            )  # fmt: skip
    for number in range(first_block, end_block - unmasked):
        result, row_max, row_sum = _take_block(
            result, row_max, row_sum, tl.where(number < first_unmasked, number, number + unmasked), q, q_rest,
            position, last, low, high, key_head, table, pages, scales, page_stride, page_scales, scale, window, cap,
            distance_bias, head,
            HEADS, SIZE, STORED, LATENT, VALUES, KV, NATIVE_FP8, CAUSAL, KEYS, DEPTH, REST, DISTANCES, BY_PAGE, True,
        )  # fmt: skip

    result *= (1 / tl.where(row_sum > 0, row_sum, 1.0))[:, None]
    row_lse = (row_max + tl.log2(row_sum)) / LOG2_E
    if splits == 1:
        _store_or_merge(
            result, row_lse, row, head, live, out, lse, operand, sinks, out_row, lse_row,
            HEADS * GROUP, VALUES, DEPTH, MERGE, STORES,
        )  # fmt: skip
    else:
        part = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * QUERIES + tl.arange(0, QUERIES)
        columns = tl.arange(0, DEPTH)[None, :]
        tl.store(parts + part[:, None] * VALUES + columns, result, live[:, None] & (columns < VALUES))
        tl.store(part_lse + part, row_lse, live)


@triton.jit(do_not_specialize=["short_rows", "max_splits"])
def merge_splits(
    short_rows, max_splits, out, lse, operand, sinks, parts, part_lse, span_count, spans, ranges, last_visible,
    out_row, lse_row, max_spans, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUES: tl.constexpr, MERGE: tl.constexpr, STORES: tl.constexpr,
    DECODES: tl.constexpr, CAUSAL: tl.constexpr, SPANS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    MIN_KEYS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    """The first axis of the grid is that of attend_tiles. The second takes SOME of a tile's queries at a time."""
    span, tile = _find_tile(span_count, spans, max_spans, short_rows, HEADS, GROUP, DECODES, SPANS, QUERIES)
    if span == SPANS:
        return
    low, high, _low, _high = _seen_keys(span, tile, spans, ranges, last_visible, window, GROUP, CAUSAL, QUERIES)
    _share, splits = _split(low, high, max_splits, KEYS, MIN_KEYS)
    if splits == 1:
        return
    in_tile = tl.program_id(1) * SOME + tl.arange(0, SOME)
    query = tile * QUERIES + in_tile
    live = query < tl.load(spans + 3 * span + 1) * GROUP
    row = (tl.load(spans + 3 * span) + query // GROUP).to(tl.int64)
    head = tl.program_id(0) % HEADS * GROUP + query % GROUP

    split, columns = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, DEPTH)[None, None, :]
    part = (tl.program_id(0) * max_splits + split) * QUERIES + in_tile[:, None, None]
    written = live[:, None, None] & (split < splits)
    results = tl.load(parts + part * VALUES + columns, written & (columns < VALUES), 0.0)
    split_lse = tl.load(part_lse + part, written, -INFINITY)
    row_max = tl.maximum(tl.max(split_lse, 1), _LOWEST)
    shares = tl.exp(split_lse - row_max[:, None, :])
    row_sum = tl.sum(shares, 1)
    result = tl.sum(results * shares, 1) / tl.where(row_sum > 0, row_sum, 1.0)
    _store_or_merge(
        result, (row_max + tl.log(row_sum)).reshape(SOME), row, head, live, out, lse, operand, sinks, out_row, lse_row,
        HEADS * GROUP, VALUES, DEPTH, MERGE, STORES,
    )  # fmt: skip
