"""The sampler's kernels. Nothing is sorted: top-k and top-p are thresholds, found by bisection.

Many programs first reduce a row to the maximum and the weight of each group of adjacent tokens. One program then takes
the best groups as its candidates. If they hold every token that the filters keep, it samples from them, and gets the
token that the whole row would give. Otherwise the last kernel searches the whole row.

A request is: target, top_count, whether its logits were edited, top_k, uniform, temperature, top_p, min_p.
"""

import triton
import triton.language as tl

from tonnage.core.sequences import BROKEN_RANK
from tonnage.kernels.cuda import scratch
from tonnage.kernels.cuda.numbers import INFINITY, LOG2_E

_REQUEST_WORDS, _RESULT_WORDS = tl.constexpr(scratch.REQUEST_WORDS), tl.constexpr(scratch.RESULT_WORDS)
_EDIT_WORDS, _MAX_ALTERNATIVES = tl.constexpr(scratch.EDIT_WORDS), tl.constexpr(scratch.MAX_ALTERNATIVES)
_GROUP = tl.constexpr(scratch.GROUP_TOKENS)
_BROKEN_RANK = tl.constexpr(BROKEN_RANK)
_NO_TOKEN = tl.constexpr(0x7FFFFFFF)
_ONE_BITS = tl.constexpr(0x3F800000)
IN_PROMPT = 1 << 30  # a token's count is its uses in the output, plus this if the prompt has it
_IN_PROMPT = tl.constexpr(IN_PROMPT)


@triton.jit
def _real(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _count_tokens(counts, history, length, prompt_tokens, first, TOKENS: tl.constexpr):
    """The counts of the TOKENS tokens from `first` on, which start from zero."""
    for start in range(0, length, TOKENS):
        place = start + tl.arange(0, TOKENS)
        token = tl.load(history + place, place < length, -1)
        own = (token >= first) & (token < first + TOKENS)
        tl.atomic_or(counts + token, _IN_PROMPT, own & (place < prompt_tokens), sem="relaxed")
        tl.atomic_add(counts + token, 1, own & (place >= prompt_tokens), sem="relaxed")


@triton.jit
def edit_logits(edited, logits, edits, vocabulary, logits_row, TOKENS: tl.constexpr):
    """Applies masks, biases and penalties. The grid is the headers that `edits` starts with, by blocks of tokens.

    A header is: row, first word, the lengths of the mask, of the biases and of the history, the prompt's length, and
    the three penalties. From that word on come the mask, the biased tokens, their biases, and the history.
    Without a mask, its length is -1. If the prompt's length is -1, every token's count stands in for the history.
    """
    header = edits + tl.program_id(0) * _EDIT_WORDS
    row, mask, mask_words = tl.load(header).to(tl.int64), edits + tl.load(header + 1), tl.load(header + 2)
    biases, length, prompt_tokens = tl.load(header + 3), tl.load(header + 4), tl.load(header + 5)
    biased = mask + tl.maximum(mask_words, 0)
    history, target, first = biased + 2 * biases, edited + row * vocabulary, tl.program_id(1) * TOKENS
    token = first + tl.arange(0, TOKENS)
    live = token < vocabulary

    count = tl.load(history + token, live & (prompt_tokens < 0), 0)
    if (length > 0) & (prompt_tokens >= 0):  # they are counted in the place of the result
        counts = target.to(tl.pointer_type(tl.int32))
        tl.store(counts + token, 0, live)
        tl.debug_barrier()
        _count_tokens(counts, history, length, prompt_tokens, first, TOKENS)
        tl.debug_barrier()
        count = tl.load(counts + token, live, 0, volatile=True)
        tl.debug_barrier()
    x = tl.load(logits + row * logits_row + token, live, 0.0)
    if biases > 0:
        tl.store(target + token, x, live)
        tl.debug_barrier()
        for start in range(0, biases, TOKENS):
            place = start + tl.arange(0, TOKENS)
            listed = tl.load(biased + place, place < biases, -1)
            own = (listed >= first) & (listed < first + TOKENS)
            bias = tl.load(biased + biases + place, own, 0).to(tl.float32, bitcast=True)
            tl.atomic_add(target + listed, bias, own, sem="relaxed")
        tl.debug_barrier()
        x = tl.load(target + token, live, 0.0, volatile=True)
        tl.debug_barrier()

    presence, frequency, repetition, uses = _real(header + 6), _real(header + 7), _real(header + 8), count % _IN_PROMPT
    x = tl.where(count > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    x -= tl.where(uses > 0, uses * frequency + presence, 0.0)
    bit = tl.load(mask + token // 32, token // 32 < mask_words, 0) >> token % 32 & 1
    tl.store(target + token, tl.where((mask_words < 0) | (bit != 0), x, -INFINITY), live)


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
def _scale(settings):
    return 1 / _real(settings + 5) * LOG2_E


@triton.jit
def _min_threshold(settings):
    return tl.maximum(_real(settings + 7), 1.2e-38)


@triton.jit
def _filter(values, count, row_max, settings, best_outside, sum_outside, TOKENS: tl.constexpr):
    """The least weight that min-p, top-k and top-p keep, and the sum of the kept ones.

    The row may have other tokens, with this greatest weight and this sum. It is right if the result is above theirs.
    """
    top_k, top_p, scale = tl.load(settings + 3), _real(settings + 6), _scale(settings)
    threshold, row_sum = _min_threshold(settings), 0.0
    for stage in range(2):  # top_k, then top_p; in a loop, so that the search is compiled once
        filters = tl.where(stage == 0, top_k > 0, top_p < 1)
        if filters:
            whole = row_sum + tl.where(threshold > best_outside, 0.0, sum_outside)
            needed = tl.where(stage == 0, top_k.to(tl.float32), top_p * whole)
            threshold = _find_threshold(values, count, row_max, scale, threshold, needed, stage == 0, TOKENS)
        if filters | (stage == 0):
            row_sum, _least, _below = _survey(values, count, row_max, scale, threshold, False, TOKENS)
    return threshold, row_sum


@triton.jit
def _locate(weights, left):
    """The last place that has weight and starts at or before `left`, and how far past its start that lies."""
    place, starts = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, place, weights.shape[0] - 1), 0)  # in case a rounding has made `left` negative
    found = tl.max(tl.where((weights > 0) & (starts <= left), place, first), 0)
    return found, left - tl.sum(tl.where(place == found, starts, 0.0), 0)


@triton.jit
def _draw(values, count, row_max, scale, threshold, left, TOKENS: tl.constexpr):
    """The kept token in whose weight `left` falls: first its block, and then its place there."""
    block, within = 0, 0.0
    for first in range(0, count, TOKENS):
        some = _weights(values, first + tl.arange(0, TOKENS), count, row_max, scale)
        part = tl.sum(tl.where(some >= threshold, some, 0.0), 0)
        reached = (left >= 0) & (part > 0)
        block, within, left = tl.where(reached, first, block), tl.where(reached, left, within), left - part
    weights = _weights(values, tl.multiple_of(block, TOKENS) + tl.arange(0, TOKENS), count, row_max, scale)
    place, _within = _locate(tl.where(weights >= threshold, weights, 0.0), within)
    return tl.minimum(block + place, count - 1)


@triton.jit
def _row_values(logits, edited, settings, row, vocabulary, logits_row):
    values = logits + row * logits_row
    if tl.load(settings + 2) != 0:
        values = edited + row * vocabulary
    return values


@triton.jit
def summarize_groups(summaries, logits, edited, requests, vocabulary, logits_row, summary_row, TOKENS: tl.constexpr):
    """The grid is rows by blocks of tokens. A row's summary has three values for each group, one kind after another.

    Those are its maximum, the sum of its weights if that weighs 1, and 1 if a raw logit is NaN or +infinity.
    """
    row, groups = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, _GROUP)
    settings, summary = requests + row * _REQUEST_WORDS, summaries + row * summary_row
    group = tl.program_id(1) * (TOKENS // _GROUP) + tl.arange(0, TOKENS // _GROUP)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    x = _read(_row_values(logits, edited, settings, row, vocabulary, logits_row), token, vocabulary)
    maxima = tl.max(x, 1)
    weights = tl.where(x > -INFINITY, tl.exp2((x - maxima[:, None]) * _scale(settings)), 0.0)  # unused if it is greedy
    raw = tl.load(logits + row * logits_row + token, token < vocabulary, 0.0)
    tl.store(summary + group, maxima, group < groups)
    tl.store(summary + groups + group, tl.sum(weights, 1), group < groups)
    tl.store(summary + 2 * groups + group, tl.max(tl.where(raw < INFINITY, 0.0, 1.0), 1), group < groups)


@triton.jit
def _sample_best_groups(values, vocabulary, summary, row_max, tops, masses, settings, CHOSEN: tl.constexpr):
    """The token, or -1 if the CHOSEN best groups may lack one that is kept. Their copy follows the summary."""
    groups, scale = tl.cdiv(vocabulary, _GROUP), _scale(settings)
    numbers, candidates = (summary + 3 * groups).to(tl.pointer_type(tl.int32)), summary + 3 * groups + CHOSEN
    cutoff = _find_threshold(summary, groups, row_max, scale, _min_threshold(settings), CHOSEN + 1, True, tops.shape[0])
    chosen = tops > cutoff
    place, count = tl.cumsum(chosen.to(tl.int32), 0) - 1, tl.sum(chosen.to(tl.int32), 0)
    tl.store(numbers + place, tl.arange(0, tops.shape[0]), chosen & (place < CHOSEN))
    tl.debug_barrier()
    index = tl.arange(0, CHOSEN * _GROUP)
    listed = index // _GROUP < count
    token = tl.where(listed, tl.load(numbers + index // _GROUP, listed, 0) * _GROUP + index % _GROUP, vocabulary)
    tl.store(candidates + index, _read(values, token, vocabulary))
    tl.debug_barrier()

    # Once min-p or top-k has dropped some of the other tokens, their sum is not known, and no top-p can be reached.
    best_outside, sum_outside = tl.max(tl.where(chosen, 0.0, tops), 0), tl.sum(tl.where(chosen, 0.0, masses), 0)
    sum_outside = tl.where((tl.load(settings + 3) > 0) | (_real(settings + 7) > 0), INFINITY, sum_outside)
    size: tl.constexpr = CHOSEN * _GROUP
    threshold, kept = _filter(candidates, size, row_max, settings, best_outside, sum_outside, size)
    drawn = _draw(candidates, size, row_max, scale, threshold, _real(settings + 4) * kept, size)
    return tl.where((threshold > best_outside) & (count <= CHOSEN), tl.max(tl.where(index == drawn, token, -1), 0), -1)


@triton.jit
def sample_candidates(
    summaries, logits, edited, requests, vocabulary, logits_row, summary_row, GROUPS: tl.constexpr, CHOSEN: tl.constexpr
):  # fmt: skip
    """A program for each row. The token that it finds becomes the request's target."""
    row, groups, group = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, _GROUP), tl.arange(0, GROUPS)
    settings, summary = requests + row * _REQUEST_WORDS, summaries + row * summary_row
    if tl.load(settings) >= 0:
        return
    values = _row_values(logits, edited, settings, row, vocabulary, logits_row)
    row_max, best = _next_best(summary, groups, INFINITY, -1, GROUPS)
    if (_real(settings + 5) > 0) & (tl.abs(row_max) < INFINITY):
        tops = _weights(summary, group, groups, row_max, _scale(settings))
        masses = tops * tl.load(summary + groups + group, group < groups, 0.0)
        if (tl.load(settings + 3) > 0) | (_real(settings + 6) < 1) | (_real(settings + 7) > 0):
            token = _sample_best_groups(values, vocabulary, summary, row_max, tops, masses, settings, CHOSEN)
        else:
            drawn, within = _locate(masses, _real(settings + 4) * tl.sum(masses, 0))
            weights = _weights(values, drawn * _GROUP + tl.arange(0, _GROUP), vocabulary, row_max, _scale(settings))
            place, _within = _locate(weights, within)
            token = drawn * _GROUP + place
    else:
        own = best * _GROUP + tl.arange(0, _GROUP)
        token = tl.min(tl.where(_read(values, own, vocabulary) == row_max, own, _NO_TOKEN), 0)
    tl.debug_barrier()  # every thread has read the target
    tl.store(settings, tl.where(token < vocabulary, token, -1))


@triton.jit
def _reaches(values, count, limit, TOKENS: tl.constexpr):
    """Whether some value is NaN, or not below the limit."""
    found = tl.zeros((TOKENS,), tl.int32)
    for first in range(0, count, TOKENS):
        place = first + tl.arange(0, TOKENS)
        found = tl.where(tl.load(values + place, place < count, 0.0) < limit, found, 1)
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


@triton.jit(do_not_specialize_on_alignment=["sampled"])
def sample_rows(
    sampled, results, summaries, logits, edited, requests, vocabulary, logits_row, summary_row, TOKENS: tl.constexpr
):  # fmt: skip
    """A program for each row. A result is: token, logprob, rank, the alternatives' tokens, and their logprobs."""
    row = tl.program_id(0).to(tl.int64)
    settings, result, raw = requests + row * _REQUEST_WORDS, results + row * _RESULT_WORDS, logits + row * logits_row
    token, top_count = tl.load(settings), tl.load(settings + 1)
    if token < 0:
        values = _row_values(logits, edited, settings, row, vocabulary, logits_row)
        row_max, token = _next_best(values, vocabulary, INFINITY, -1, TOKENS)
        if (_real(settings + 5) > 0) & (tl.abs(row_max) < INFINITY):
            threshold, kept = _filter(values, vocabulary, row_max, settings, 0.0, 0.0, TOKENS)
            token = _draw(values, vocabulary, row_max, _scale(settings), threshold, _real(settings + 4) * kept, TOKENS)
    tl.store(sampled + row, token)
    tl.store(result, token)
    if top_count >= 0:
        _report(result, raw, vocabulary, token, top_count, TOKENS)
    else:
        tl.store(result + 2, 0)
    if summaries is not None:
        groups = tl.cdiv(vocabulary, _GROUP)
        is_broken = _reaches(summaries + row * summary_row + 2 * groups, groups, 1.0, TOKENS)
    else:
        is_broken = _reaches(raw, vocabulary, INFINITY, TOKENS)
    if is_broken:
        tl.store(result + 2, _BROKEN_RANK)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens", "sampled"])
def feed_tokens(tokens, sampled, count, TOKENS: tl.constexpr):
    place = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    token = tl.load(tokens + place, place < count, 0)
    tl.store(tokens + place, tl.load(sampled + (-1 - token), token < 0, 0), token < 0)
