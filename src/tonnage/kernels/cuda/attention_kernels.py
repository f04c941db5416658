"""Paged attention. One kernel serves prefill and decoding.

A tile holds the queries of one sequence that share a key head, token by token. Where tiles are too few to fill the
chip, and their keys are many, those are split among several programs, and a second kernel merges their results.
"""

import triton
import triton.language as tl

from tonnage.kernels.cuda.numbers import INFINITY, LOG2_E, find_owner, from_e4m3, soft_cap
from tonnage.kernels.cuda.overlap import admit_next, await_earlier, take_turn
from tonnage.kernels.cuda.pages import PAGE

_LOWEST = tl.constexpr(-1e30)  # stands for the peak of no scores, as infinities cannot be subtracted
_SLOTS_AT_ONCE = tl.constexpr(512)


@triton.jit
def _find_tile(span_count, spans, most_spans, HEADS, GROUP, DECODES, SPANS, QUERIES):
    """Whether this program has a tile, its span, and its place there. The last tiles see most keys, so start first."""
    index = tl.arange(0, SPANS)
    rows = tl.load(spans + 3 * index + 1, index < most_spans, 0)
    own = (index < tl.load(span_count)) & (rows == 1 if DECODES else rows > 1)
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    span, tile = find_owner(tl.where(own, tl.cdiv(rows * GROUP, QUERIES), 0), number)
    return span < SPANS, tl.where(span < SPANS, span, 0), tile


@triton.jit
def _seen_keys(span, tile, spans, ranges, window, GROUP, CAUSAL, QUERIES):
    """The positions that some query of the tile sees, and those that all of them see: each a start and an end."""
    rows, start = tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    first_page, page_count = tl.load(ranges + 3 * span + 1), tl.load(ranges + 3 * span + 2)
    first = start + tile * QUERIES // GROUP
    end = start + (tl.minimum(rows, tl.cdiv((tile + 1) * QUERIES, GROUP)) if CAUSAL else rows)
    low, high = tl.maximum(first_page * PAGE, first - window + 1), tl.minimum((first_page + page_count) * PAGE, end)
    return low, high, tl.maximum(low, end - window), tl.minimum(high, first + 1) if CAUSAL else high


@triton.jit
def _split(low, high, most_splits, KEYS, LEAST_KEYS):
    """The blocks of keys in each split, and the number of splits."""
    blocks = tl.cdiv(high, KEYS) - low // KEYS
    share = tl.maximum(tl.cdiv(blocks, most_splits), LEAST_KEYS // KEYS)
    return share, tl.maximum(tl.cdiv(blocks, share), 1)


@triton.jit
def _are_here(table, first_page, last_page):
    lowest = tl.zeros((_SLOTS_AT_ONCE,), tl.int32)
    for first in range(first_page, last_page, _SLOTS_AT_ONCE):
        page = first + tl.arange(0, _SLOTS_AT_ONCE)
        lowest = tl.minimum(lowest, tl.load(table + page, page < last_page, 0))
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
    result, peak, mass, block, q, q_rest, position, low, high, key_head, table, pages, scales, page_stride, page_scales,
    scale, window, cap, HEADS, SIZE, STORED, LATENT, VALUES, KV, NATIVE_FP8, CAUSAL, KEYS, DEPTH, REST, MASKED,
):  # fmt: skip
    """Adds a block of keys to the running softmax. Unless it is MASKED, all of them are here, and seen by all."""
    key = tl.arange(0, KEYS)
    slot = tl.zeros((KEYS,), tl.int32)
    for index in tl.static_range((KEYS + PAGE - 1) // PAGE):
        page = block * KEYS // PAGE + index
        one = tl.load(table + page, (page >= low // PAGE) & (page * PAGE < high), -1)
        slot = tl.where(key >= index * PAGE, one, slot)
    at = block * KEYS + key
    here = (slot >= 0) & (at >= low) & (at < high) if MASKED else None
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
    if MASKED and CAUSAL:
        # Unsigned, a key from the future is older than any window. So is one that is elsewhere, placed there.
        age = position[:, None] - tl.where(here, at, 0x7FFFFFFF)[None, :]
        scores = tl.where(age.to(tl.uint32, bitcast=True) < window, scores, -INFINITY)
    elif MASKED:
        scores = tl.where(here[None, :], scores, -INFINITY)

    new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights, fade = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
    result = tl.dot(weights.to(v.dtype), v, result * fade[:, None], input_precision="ieee")
    return result, new_peak, mass * fade + tl.sum(weights, 1)


@triton.jit
def _deliver(
    result, log_sum, row, head, live, out, log_sums, operand, out_row, log_sums_row,
    QUERY_HEADS, VALUES, DEPTH, MERGE, STORES,
):  # fmt: skip
    columns = tl.arange(0, DEPTH)[None, :]
    inside = live[:, None] & (columns < VALUES)
    target, log_target = out + (row * out_row + head * VALUES)[:, None] + columns, log_sums + row * log_sums_row + head
    if MERGE:
        old = tl.load(log_target, live, 0.0)
        peak = tl.maximum(tl.maximum(old, log_sum), _LOWEST)
        old_share, new_share = tl.exp(old - peak), tl.exp(log_sum - peak)
        mass = old_share + new_share
        result = old_share[:, None] * tl.load(target, inside, 0.0) + new_share[:, None] * result
        result /= tl.where(mass > 0, mass, 1.0)[:, None]
        log_sum = peak + tl.log(mass)
        tl.debug_barrier()  # many threads read a log-sum, and one writes it
    if STORES:
        tl.store(target, result, inside)
    tl.store(log_target, log_sum, live)
    if operand is not None:
        places = ((row * QUERY_HEADS + head) * VALUES)[:, None] + columns
        tl.store(operand + places, result.to(operand.dtype.element_ty), inside)


@triton.jit
def attend_tiles(
    out, log_sums, operand, parts, part_log_sums, queries, pages, scales, span_count, spans, ranges, slots,
    out_row, log_sums_row, queries_row, page_stride, page_scales, most_spans, scale, window, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, LATENT: tl.constexpr,
    VALUES: tl.constexpr, KV: tl.constexpr, NATIVE_FP8: tl.constexpr, MERGE: tl.constexpr, STORES: tl.constexpr,
    DECODES: tl.constexpr, CAUSAL: tl.constexpr, SPANS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    LEAST_KEYS: tl.constexpr, DEPTH: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """The first axis of the grid is tiles and key heads. The second is the most splits that a tile may take."""
    found, span, tile = _find_tile(span_count, spans, most_spans, HEADS, GROUP, DECODES, SPANS, QUERIES)
    first_row, rows, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    table = slots + (tl.load(ranges + 3 * span) - tl.load(ranges + 3 * span + 1))
    low, high, common_low, common_high = _seen_keys(span, tile, spans, ranges, window, GROUP, CAUSAL, QUERIES)
    share, splits = _split(low, high, tl.num_programs(1), KEYS, LEAST_KEYS)
    await_earlier()
    if not found or tl.program_id(1) >= splits:
        return
    key_head, query = tl.program_id(0) % HEADS, tile * QUERIES + tl.arange(0, QUERIES)
    live, position = query < rows * GROUP, start + query // GROUP
    row, head = (first_row + query // GROUP).to(tl.int64), key_head * GROUP + query % GROUP

    multiplied: tl.constexpr = tl.float16 if pages.dtype.element_ty.primitive_bitwidth == 8 else pages.dtype.element_ty
    q_starts = row * queries_row + head * SIZE
    q = _load_vectors(queries, q_starts, None, live, 0, VALUES, DEPTH, "fp32", False).to(multiplied)
    q_rest = q
    if LATENT > 0:
        q_rest = _load_vectors(queries, q_starts, None, live, LATENT, SIZE - LATENT, REST, "fp32", False).to(multiplied)

    first_block = low // KEYS + tl.program_id(1) * share
    last_block = tl.minimum(first_block + share, tl.cdiv(high, KEYS))
    peak, mass = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, DEPTH), tl.float32)
    # Masks take most of a block's instructions, so prefill first takes the blocks that need none.
    first_plain, plain = last_block, 0
    if not DECODES:
        first_plain = tl.maximum(first_block, tl.cdiv(common_low, KEYS))
        plain = tl.maximum(tl.minimum(last_block, common_high // KEYS) - first_plain, 0)
        last_page = tl.where(plain > 0, tl.cdiv((first_plain + plain) * KEYS, PAGE), 0)
        plain = tl.where(_are_here(table, first_plain * KEYS // PAGE, last_page), plain, 0)
        for block in range(first_plain, first_plain + plain):
            result, peak, mass = _take_block(
                result, peak, mass, block, q, q_rest, position, low, high, key_head, table, pages, scales, page_stride,
                page_scales, scale, window, cap,
                HEADS, SIZE, STORED, LATENT, VALUES, KV, NATIVE_FP8, CAUSAL, KEYS, DEPTH, REST, False,
            )  # fmt: skip
    for number in range(first_block, last_block - plain):
        result, peak, mass = _take_block(
            result, peak, mass, tl.where(number < first_plain, number, number + plain), q, q_rest, position, low, high,
            key_head, table, pages, scales, page_stride, page_scales, scale, window, cap,
            HEADS, SIZE, STORED, LATENT, VALUES, KV, NATIVE_FP8, CAUSAL, KEYS, DEPTH, REST, True,
        )  # fmt: skip
    admit_next()

    result *= (1 / tl.where(mass > 0, mass, 1.0))[:, None]
    log_sum = (peak + tl.log2(mass)) / LOG2_E
    if splits == 1:
        _deliver(
            result, log_sum, row, head, live, out, log_sums, operand, out_row, log_sums_row,
            HEADS * GROUP, VALUES, DEPTH, MERGE, STORES,
        )  # fmt: skip
    else:
        part = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * QUERIES + tl.arange(0, QUERIES)
        columns = tl.arange(0, DEPTH)[None, :]
        tl.store(parts + part[:, None] * VALUES + columns, result, live[:, None] & (columns < VALUES))
        tl.store(part_log_sums + part, log_sum, live)


@triton.jit(do_not_specialize=["most_splits"])
def merge_splits(
    most_splits, out, log_sums, operand, parts, part_log_sums, span_count, spans, ranges,
    out_row, log_sums_row, most_spans, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, VALUES: tl.constexpr, MERGE: tl.constexpr, STORES: tl.constexpr,
    DECODES: tl.constexpr, CAUSAL: tl.constexpr, SPANS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    LEAST_KEYS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    """The first axis of the grid is that of attend_tiles. The second takes SOME of a tile's queries at a time."""
    found, span, tile = _find_tile(span_count, spans, most_spans, HEADS, GROUP, DECODES, SPANS, QUERIES)
    low, high, _low, _high = _seen_keys(span, tile, spans, ranges, window, GROUP, CAUSAL, QUERIES)
    _share, splits = _split(low, high, most_splits, KEYS, LEAST_KEYS)
    in_tile = tl.program_id(1) * SOME + tl.arange(0, SOME)
    query = tile * QUERIES + in_tile
    live = query < tl.load(spans + 3 * span + 1) * GROUP
    row = (tl.load(spans + 3 * span) + query // GROUP).to(tl.int64)
    head = tl.program_id(0) % HEADS * GROUP + query % GROUP
    take_turn()
    if not found or splits == 1:
        return

    split, columns = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, DEPTH)[None, None, :]
    part = (tl.program_id(0) * most_splits + split) * QUERIES + in_tile[:, None, None]
    written = live[:, None, None] & (split < splits)
    results = tl.load(parts + part * VALUES + columns, written & (columns < VALUES), 0.0)
    logs = tl.load(part_log_sums + part, written, -INFINITY)
    peak = tl.maximum(tl.max(logs, 1), _LOWEST)
    shares = tl.exp(logs - peak[:, None, :])
    mass = tl.sum(shares, 1)
    result = tl.sum(results * shares, 1) / tl.where(mass > 0, mass, 1.0)
    _deliver(
        result, (peak + tl.log(mass)).reshape(SOME), row, head, live, out, log_sums, operand, out_row, log_sums_row,
        HEADS * GROUP, VALUES, DEPTH, MERGE, STORES,
    )  # fmt: skip
