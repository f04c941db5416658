"""Sampling, with a program for each row. Nothing is sorted: top-k and top-p are thresholds, found by bisection."""

import triton
import triton.language as tl

from tonnage.core.sequences import BROKEN_RANK
from tonnage.kernels.cuda.numbers import INFINITY, LOG2_E
from tonnage.kernels.cuda.scratch import DRAW_WORDS, MAX_ALTERNATIVES, RESULT_WORDS

_DRAW_WORDS, _RESULT_WORDS = tl.constexpr(DRAW_WORDS), tl.constexpr(RESULT_WORDS)
_MAX_ALTERNATIVES = tl.constexpr(MAX_ALTERNATIVES)
_BROKEN_RANK = tl.constexpr(BROKEN_RANK)
_NO_TOKEN = tl.constexpr(0x7FFFFFFF)
_ONE_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _real(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def edit_logits(edited, logits, edits, vocabulary, logits_row, TOKENS: tl.constexpr):
    """`edits` has a header for each program, and then (token, uses, bias) for each token of each, once.

    A header is: row, first word, tokens, whether only those are allowed, and the three penalties.
    """
    header = edits + tl.program_id(0) * _DRAW_WORDS
    row, entries, count, only = tl.load(header), edits + tl.load(header + 1), tl.load(header + 2), tl.load(header + 3)
    presence, frequency, repetition = _real(header + 4), _real(header + 5), _real(header + 6)
    source, target = logits + row.to(tl.int64) * logits_row, edited + row.to(tl.int64) * vocabulary
    for first in range(0, vocabulary, TOKENS):
        token = first + tl.arange(0, TOKENS)
        tl.store(
            target + token, tl.load(source + token, (token < vocabulary) & (only == 0), -INFINITY), token < vocabulary
        )
    tl.debug_barrier()
    for first in range(0, count, TOKENS // 8):
        entry = first + tl.arange(0, TOKENS // 8)
        live = entry < count
        listed, uses = tl.load(entries + 3 * entry, live, 0), tl.load(entries + 3 * entry + 1, live, 0)
        x = tl.load(source + listed, live, 0.0) + tl.load(entries + 3 * entry + 2, live, 0).to(tl.float32, bitcast=True)
        x = tl.where(uses >= 0, tl.where(x > 0, x / repetition, x * repetition), x)  # -1 is not in the history
        tl.store(target + listed, x - tl.where(uses > 0, uses * frequency + presence, 0.0), live)


@triton.jit
def _read(values, token, vocabulary):
    x = tl.load(values + token, token < vocabulary, -INFINITY)
    return tl.where(x == x, x, -INFINITY)


@triton.jit
def _next_best(values, vocabulary, last_value, last_token, TOKENS: tl.constexpr):
    """The value and the token that follow these, from the highest value down, and of equal ones, by token."""
    best, best_token = tl.full((TOKENS,), -INFINITY, tl.float32), tl.full((TOKENS,), _NO_TOKEN, tl.int32)
    for first in range(0, vocabulary, TOKENS):
        token = first + tl.arange(0, TOKENS)
        x = _read(values, token, vocabulary)
        follows = (token < vocabulary) & ((x < last_value) | ((x == last_value) & (token > last_token)))
        better = follows & ((x > best) | (best_token == _NO_TOKEN))
        best, best_token = tl.where(better, x, best), tl.where(better, token, best_token)
    value = tl.max(best, 0)
    return value, tl.min(tl.where(best == value, best_token, _NO_TOKEN), 0)


@triton.jit
def _weights(values, token, vocabulary, row_max, scale):
    """The likeliest token weighs 1."""
    return tl.exp2((_read(values, token, vocabulary) - row_max) * scale)


@triton.jit
def _survey(values, vocabulary, row_max, scale, threshold, counts, TOKENS: tl.constexpr):
    """The count or the sum of the weights from the threshold up, the least of them, and the greatest of the others."""
    amount, below = tl.zeros((TOKENS,), tl.float32), tl.zeros((TOKENS,), tl.float32)
    least = tl.full((TOKENS,), 1.0, tl.float32)
    for first in range(0, vocabulary, TOKENS):
        weights = _weights(values, first + tl.arange(0, TOKENS), vocabulary, row_max, scale)
        kept = weights >= threshold
        amount += tl.where(kept, tl.where(counts, 1.0, weights), 0.0)
        least, below = tl.minimum(least, tl.where(kept, weights, 1.0)), tl.maximum(below, tl.where(kept, 0.0, weights))
    return tl.sum(amount, 0), tl.min(least, 0), tl.max(below, 0)


@triton.jit
def _find_threshold(values, vocabulary, row_max, scale, threshold, needed, counts, TOKENS: tl.constexpr):
    """Binary search for the top-k or top-p threshold: the highest that keeps the count or the sum that is `needed`.

    Positive floats order as their bits do, and each bound moves on to a real weight.
    """
    low, high = threshold.to(tl.int32, bitcast=True), tl.full((), _ONE_BITS, tl.int32)
    while low < high:
        middle = ((low + high + 1) // 2).to(tl.float32, bitcast=True)
        amount, least, below = _survey(values, vocabulary, row_max, scale, middle, counts, TOKENS)
        low = tl.where(amount >= needed, least.to(tl.int32, bitcast=True), low)
        high = tl.where(amount >= needed, high, below.to(tl.int32, bitcast=True))
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _draw_token(values, vocabulary, row_max, settings, TOKENS: tl.constexpr):
    top_k, top_p, scale = tl.load(settings + 3), _real(settings + 6), 1 / _real(settings + 5) * LOG2_E
    threshold, row_sum = tl.maximum(_real(settings + 7), 1.2e-38), 0.0
    for stage in range(2):  # top_k, then top_p; in a loop, so that the search is compiled once
        filters = tl.where(stage == 0, top_k > 0, top_p < 1)
        if filters:
            needed = tl.where(stage == 0, top_k.to(tl.float32), top_p * row_sum)
            threshold = _find_threshold(values, vocabulary, row_max, scale, threshold, needed, stage == 0, TOKENS)
        if filters | (stage == 0):
            row_sum, _least, _below = _survey(values, vocabulary, row_max, scale, threshold, False, TOKENS)

    # The last block, and in it the last token, that has weight and starts at or before the draw.
    left, block, within = _real(settings + 4) * row_sum, 0, 0.0
    for first in range(0, vocabulary, TOKENS):
        some = _weights(values, first + tl.arange(0, TOKENS), vocabulary, row_max, scale)
        part = tl.sum(tl.where(some >= threshold, some, 0.0), 0)
        reached = (left >= 0) & (part > 0)
        block, within, left = tl.where(reached, first, block), tl.where(reached, left, within), left - part
    token = tl.multiple_of(block, TOKENS) + tl.arange(0, TOKENS)
    weights = _weights(values, token, vocabulary, row_max, scale)
    weights = tl.where(weights >= threshold, weights, 0.0)
    return tl.max(tl.where((weights > 0) & (tl.cumsum(weights, 0) - weights <= within), token, block), 0)


@triton.jit
def _has_nan_or_overflow(values, vocabulary, TOKENS: tl.constexpr):
    found = tl.zeros((TOKENS,), tl.int32)
    for first in range(0, vocabulary, TOKENS):
        token = first + tl.arange(0, TOKENS)
        found = tl.where(tl.load(values + token, token < vocabulary, 0.0) < INFINITY, found, 1)
    return tl.max(found, 0) > 0


@triton.jit
def _report(result, values, vocabulary, token, top_count, TOKENS: tl.constexpr):
    row_max, best = _next_best(values, vocabulary, INFINITY, -1, TOKENS)
    own = tl.load(values + token)
    row_sum, above = tl.zeros((TOKENS,), tl.float32), tl.zeros((TOKENS,), tl.int32)
    for first in range(0, vocabulary, TOKENS):
        x = _read(values, first + tl.arange(0, TOKENS), vocabulary)
        row_sum, above = row_sum + tl.exp(x - row_max), above + (x > own).to(tl.int32)
    log_sum = tl.log(tl.sum(row_sum, 0))
    tl.store(result + 1, (own - row_max - log_sum).to(tl.int32, bitcast=True))
    tl.store(result + 2, 1 + tl.sum(above, 0))
    value = row_max
    for place in range(top_count):
        if place > 0:
            value, best = _next_best(values, vocabulary, value, best, TOKENS)
        tl.store(result + 3 + place, best)
        tl.store(result + 3 + _MAX_ALTERNATIVES + place, (value - row_max - log_sum).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize_on_alignment=["drawn"])
def sample_rows(drawn, results, logits, edited, draws, vocabulary, logits_row, TOKENS: tl.constexpr):
    """A draw is: target, top_count, whether its logits were edited, top_k, uniform, temperature, top_p, min_p.

    A result is: token, logprob, rank, the alternatives' tokens, and their logprobs.
    """
    row = tl.program_id(0).to(tl.int64)
    settings, result, raw = draws + row * _DRAW_WORDS, results + row * _RESULT_WORDS, logits + row * logits_row
    token, top_count = tl.load(settings), tl.load(settings + 1)
    if token < 0:
        values = raw
        if tl.load(settings + 2) != 0:
            values = edited + row * vocabulary
        row_max, token = _next_best(values, vocabulary, INFINITY, -1, TOKENS)
        if (_real(settings + 5) > 0) & (tl.abs(row_max) < INFINITY):
            token = _draw_token(values, vocabulary, row_max, settings, TOKENS)
    tl.store(drawn + row, token)
    tl.store(result, token)
    if top_count >= 0:
        _report(result, raw, vocabulary, token, top_count, TOKENS)
    else:
        tl.store(result + 2, 0)
    if _has_nan_or_overflow(raw, vocabulary, TOKENS):
        tl.store(result + 2, _BROKEN_RANK)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens", "drawn"])
def feed_tokens(tokens, drawn, count, TOKENS: tl.constexpr):
    place = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    token = tl.load(tokens + place, place < count, 0)
    tl.store(tokens + place, tl.load(drawn + (-1 - token), token < 0, 0), token < 0)
