"""Sampling on the GPU: the Triton kernels, and the host's side, which describes the requests and reads their results.

Each row has a program. Nothing is sorted: top-k and top-p are thresholds, found by bisection.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from tonnage.core.sequences import BROKEN_RANK, TokenLogprobs
from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Scratch, Uploads, power_of_two
from tonnage.kernels.cuda.numbers import INFINITY, LOG2_E
from tonnage.kernels.cuda.scratch import MAX_ALTERNATIVES, REQUEST_WORDS, RESULT_WORDS
from tonnage.kernels.interface import SampleRequest

_REQUEST_WORDS, _RESULT_WORDS = tl.constexpr(REQUEST_WORDS), tl.constexpr(RESULT_WORDS)
_MAX_ALTERNATIVES = tl.constexpr(MAX_ALTERNATIVES)
_BROKEN_RANK = tl.constexpr(BROKEN_RANK)
_NO_TOKEN = tl.constexpr(0x7FFFFFFF)
_ONE_BITS = tl.constexpr(0x3F800000)

Words = NDArray[np.int32]
Results = Callable[[], list[TokenLogprobs]]

_TOKENS = 4096  # at a time: two 16-byte loads for each thread of 16 warps
_FED_TOKENS = 128
_UNREAD_BATCHES = 4  # with more than these under way, the oldest is read to make room


@triton.jit
def _real(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _edit_logits(edited, logits, edits, vocabulary, logits_row, TOKENS: tl.constexpr):
    """`edits` has a header for each program, and then (token, uses, bias) for each token of each, once.

    A header is: row, first word, tokens, whether only those are allowed, and the three penalties.
    """
    header = edits + tl.program_id(0) * _REQUEST_WORDS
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
def _sample_token(values, vocabulary, row_max, settings, TOKENS: tl.constexpr):
    top_k, top_p, scale = tl.load(settings + 3), _real(settings + 6), 1 / _real(settings + 5) * LOG2_E
    threshold, row_sum = tl.maximum(_real(settings + 7), 1.2e-38), 0.0
    for stage in range(2):  # top_k, then top_p; in a loop, so that the search is compiled once
        filters = tl.where(stage == 0, top_k > 0, top_p < 1)
        if filters:
            needed = tl.where(stage == 0, top_k.to(tl.float32), top_p * row_sum)
            threshold = _find_threshold(values, vocabulary, row_max, scale, threshold, needed, stage == 0, TOKENS)
        if filters | (stage == 0):
            row_sum, _least, _below = _survey(values, vocabulary, row_max, scale, threshold, False, TOKENS)

    # The last block, and in it the last token, that has weight and starts at or before the random number.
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


@triton.jit(do_not_specialize_on_alignment=["sampled"])
def _sample_rows(sampled, results, logits, edited, requests, vocabulary, logits_row, TOKENS: tl.constexpr):
    """A request is: target, top_count, whether its logits were edited, top_k, uniform, temperature, top_p, min_p.

    A result is: token, logprob, rank, the alternatives' tokens, and their logprobs.
    """
    row = tl.program_id(0).to(tl.int64)
    settings, result, raw = requests + row * _REQUEST_WORDS, results + row * _RESULT_WORDS, logits + row * logits_row
    token, top_count = tl.load(settings), tl.load(settings + 1)
    if token < 0:
        values = raw
        if tl.load(settings + 2) != 0:
            values = edited + row * vocabulary
        row_max, token = _next_best(values, vocabulary, INFINITY, -1, TOKENS)
        if (_real(settings + 5) > 0) & (tl.abs(row_max) < INFINITY):
            token = _sample_token(values, vocabulary, row_max, settings, TOKENS)
    tl.store(sampled + row, token)
    tl.store(result, token)
    if top_count >= 0:
        _report(result, raw, vocabulary, token, top_count, TOKENS)
    else:
        tl.store(result + 2, 0)
    if _has_nan_or_overflow(raw, vocabulary, TOKENS):
        tl.store(result + 2, _BROKEN_RANK)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens", "sampled"])
def _feed_tokens(tokens, sampled, count, TOKENS: tl.constexpr):
    place = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    token = tl.load(tokens + place, place < count, 0)
    tl.store(tokens + place, tl.load(sampled + (-1 - token), token < 0, 0), token < 0)


class Sampler:
    """The GPU's sampler. It starts the kernels, and returns functions that wait for their results."""

    def __init__(self, device: Device, scratch: Scratch, uploads: Uploads) -> None:
        self._device, self._scratch, self._uploads = device, scratch, uploads
        self._requests, self._edits, self._results = (
            scratch.take(name, torch.int32, scratch.capacity(name, torch.int32))
            for name in ("draws", "logit_edits", "draw_results")
        )
        self._landing = device.allocate_pinned(_UNREAD_BATCHES * self._results.nbytes).reshape(_UNREAD_BATCHES, -1)
        self._readers: dict[int, Results] = {}  # by place in `_landing`
        self._turns = itertools.cycle(range(_UNREAD_BATCHES))
        self._kernels: dict[tuple[int, ...], tuple[Kernel, Kernel]] = {}
        self._feeding = Kernel(
            device, _feed_tokens, tokens=self._requests, sampled=self._requests, count=0, TOKENS=_FED_TOKENS
        )

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest], sampled: torch.Tensor) -> Results:
        (editing, sampling), vocabulary = self._kernels_for(logits), logits.shape[1]
        for count, words in self._batches_of_edits(requests):
            self._uploads.send(self._edits[: len(words)], words)
            editing.start((count, 1, 1))
        settings = _table(
            [
                (request.target, min(request.top_count, MAX_ALTERNATIVES, vocabulary), _edits(request), request.top_k)
                for request in requests
            ],
            [(request.uniform, request.temperature, request.top_p, request.min_p) for request in requests],
        )
        self._uploads.send(self._requests[: settings.size], settings)
        sampling.start((len(requests), 1, 1), sampled)

        turn = next(self._turns)
        if earlier := self._readers.get(turn):
            earlier()
        landing = self._landing[turn].view(np.int32)[: len(requests) * RESULT_WORDS]
        torch.from_numpy(landing).copy_(self._results[: len(landing)], non_blocking=True)
        wait, top_counts = self._device.mark(), settings[:, 1].tolist()
        # Long lists of alternatives are rare, and would not fit. Those rows are fetched now, one by one.
        long = {
            i: _ranked(logits[i], request.top_count)
            for i, request in enumerate(requests)
            if request.top_count > top_counts[i]
        }

        @functools.cache
        def read() -> list[TokenLogprobs]:
            wait()
            results = list(map(_result, landing.reshape(-1, RESULT_WORDS), top_counts))
            for index, (tokens, logprobs) in long.items():
                results[index] = results[index]._replace(top_tokens=tokens, top_logprobs=logprobs)
            return results

        self._readers[turn] = read
        return read

    def feed(self, tokens: torch.Tensor, sampled: torch.Tensor) -> None:
        self._feeding.start((ceil_div(len(tokens), _FED_TOKENS), 1, 1), tokens, sampled, len(tokens))

    def _kernels_for(self, logits: torch.Tensor) -> tuple[Kernel, Kernel]:
        key = (logits.data_ptr(), logits.stride(0), *logits.shape)
        if key not in self._kernels:
            shared: dict[str, Any] = {
                "warps": 16, "logits": logits, "edited": self._scratch.take("sums", torch.float32, *logits.shape),
                "vocabulary": logits.shape[1], "logits_row": logits.stride(0),
                "TOKENS": max(8, min(_TOKENS, power_of_two(logits.shape[1]) // 2)),
            }  # fmt: skip
            buffers: dict[str, Any] = {"sampled": self._requests, "results": self._results, "requests": self._requests}
            self._kernels[key] = (
                Kernel(self._device, _edit_logits, **shared, edits=self._edits),
                Kernel(self._device, _sample_rows, **shared, **buffers),
            )
        return self._kernels[key]

    def _batches_of_edits(self, requests: Sequence[SampleRequest]) -> Iterator[tuple[int, Words]]:
        """As many rows' edits at a time as the buffer holds. It holds any one row's."""
        batch: list[tuple[int, SampleRequest, Words]] = []
        words = 0
        for row, request in enumerate(requests):
            if _edits(request):
                entries = _entries(request)
                if batch and words + REQUEST_WORDS + entries.size > len(self._edits):
                    yield len(batch), _with_headers(batch)
                    batch, words = [], 0
                batch.append((row, request, entries))
                words += REQUEST_WORDS + entries.size
        if batch:
            yield len(batch), _with_headers(batch)


def _edits(request: SampleRequest) -> bool:
    return request.allowed is not None or request.bias_tokens is not None or request.history is not None


def _table(integers: Sequence[tuple[int, ...]], reals: Sequence[tuple[float, ...]]) -> Words:
    return np.hstack([np.array(integers, np.int32), np.array(reals, np.float32).view(np.int32)])


def _entries(request: SampleRequest) -> Words:
    """(token, uses in the output or -1 if the history lacks it, bias) for each token that matters."""
    none = np.empty(0, np.int32)
    history, biased, allowed = (
        none if part is None else part for part in (request.history, request.bias_tokens, request.allowed)
    )
    named = np.concatenate([history, biased, allowed])
    size = int(named.max(initial=0)) + 1
    listed, uses, bias = np.zeros(size, bool), np.full(size, -1, np.int32), np.zeros(size, np.float32)
    listed[named if request.allowed is None else allowed] = True
    uses[history] = 0
    np.add.at(uses, history[request.prompt_tokens :], np.int32(1))
    if request.bias_values is not None:
        np.add.at(bias, biased, request.bias_values)
    tokens = np.flatnonzero(listed).astype(np.int32)
    return np.stack([tokens, uses[tokens], bias[tokens].view(np.int32)], axis=1)


def _with_headers(batch: Sequence[tuple[int, SampleRequest, Words]]) -> Words:
    firsts = itertools.accumulate((entries.size for *_, entries in batch), initial=REQUEST_WORDS * len(batch))
    headers = _table(
        [
            (row, first, len(own), request.allowed is not None)
            for (row, request, own), first in zip(batch, firsts, strict=False)
        ],
        [
            (request.presence_penalty, request.frequency_penalty, request.repetition_penalty, 0)
            for _, request, _ in batch
        ],
    )
    return np.concatenate([headers.ravel(), *(entries.ravel() for *_, entries in batch)])


def _result(words: Words, top_count: int) -> TokenLogprobs:
    if top_count < 0:
        return TokenLogprobs(int(words[0]), 0.0, int(words[2]), [], [])
    reals = words.view(np.float32)
    tokens, logprobs = words[3:][:top_count], reals[3 + MAX_ALTERNATIVES :][:top_count]
    return TokenLogprobs(int(words[0]), float(reals[1]), int(words[2]), tokens.tolist(), logprobs.tolist())


def _ranked(logits: torch.Tensor, count: int) -> tuple[list[int], list[float]]:
    row = logits.cpu()
    top = row.argsort(descending=True, stable=True)[:count]
    return top.tolist(), row.log_softmax(0)[top].tolist()
