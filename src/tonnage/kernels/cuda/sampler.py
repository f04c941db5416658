"""The host's side of sampling: it describes the draws, and reads their results when they are asked for."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.sequences import TokenLogprobs
from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Scratch, power_of_two
from tonnage.kernels.cuda.sample_kernels import edit_logits, feed_tokens, sample_rows
from tonnage.kernels.cuda.scratch import DRAW_WORDS, MAX_ALTERNATIVES, RESULT_WORDS
from tonnage.kernels.cuda.uploads import Uploads
from tonnage.kernels.interface import SampleRequest

Words = NDArray[np.int32]
Results = Callable[[], list[TokenLogprobs]]

_TOKENS = 4096  # at a time: two 16-byte loads for each thread of 16 warps
_FED_TOKENS = 128
_UNREAD_BATCHES = 4  # with more than these under way, the oldest is read to make room


class Sampler:
    def __init__(self, device: Device, scratch: Scratch, uploads: Uploads) -> None:
        self._device, self._scratch, self._uploads = device, scratch, uploads
        self._draws, self._edits, self._results = (
            scratch.take(name, torch.int32, scratch.capacity(name, torch.int32))
            for name in ("draws", "logit_edits", "draw_results")
        )
        self._landing = device.allocate_pinned(_UNREAD_BATCHES * self._results.nbytes).reshape(_UNREAD_BATCHES, -1)
        self._readers: dict[int, Results] = {}  # by place in `_landing`
        self._turns = itertools.cycle(range(_UNREAD_BATCHES))
        self._kernels: dict[tuple[int, ...], tuple[Kernel, Kernel]] = {}
        self._feeding = Kernel(device, feed_tokens, tokens=self._draws, drawn=self._draws, count=0, TOKENS=_FED_TOKENS)

    def sample(self, logits: torch.Tensor, draws: Sequence[SampleRequest], drawn: torch.Tensor) -> Results:
        (editing, sampling), vocabulary = self._kernels_for(logits), logits.shape[1]
        for count, words in self._batches_of_edits(draws):
            self._uploads.send(self._edits[: len(words)], words)
            editing.start((count, 1, 1))
        settings = _table(
            [
                (draw.target, min(draw.top_count, MAX_ALTERNATIVES, vocabulary), _edits(draw), draw.top_k)
                for draw in draws
            ],
            [(draw.uniform, draw.temperature, draw.top_p, draw.min_p) for draw in draws],
        )
        self._uploads.send(self._draws[: settings.size], settings)
        sampling.start((len(draws), 1, 1), drawn)

        turn = next(self._turns)
        if earlier := self._readers.get(turn):
            earlier()
        landing = self._landing[turn].view(np.int32)[: len(draws) * RESULT_WORDS]
        torch.from_numpy(landing).copy_(self._results[: len(landing)], non_blocking=True)
        wait, top_counts = self._device.mark(), settings[:, 1].tolist()
        # Long lists of alternatives are rare, and would not fit. Those rows are fetched now, one by one.
        long = {i: _ranked(logits[i], draw.top_count) for i, draw in enumerate(draws) if draw.top_count > top_counts[i]}

        @functools.cache
        def read() -> list[TokenLogprobs]:
            wait()
            results = list(map(_result, landing.reshape(-1, RESULT_WORDS), top_counts))
            for index, (tokens, logprobs) in long.items():
                results[index] = results[index]._replace(top_tokens=tokens, top_logprobs=logprobs)
            return results

        self._readers[turn] = read
        return read

    def feed(self, tokens: torch.Tensor, drawn: torch.Tensor) -> None:
        self._feeding.start((ceil_div(len(tokens), _FED_TOKENS), 1, 1), tokens, drawn, len(tokens))

    def _kernels_for(self, logits: torch.Tensor) -> tuple[Kernel, Kernel]:
        key = (logits.data_ptr(), logits.stride(0), *logits.shape)
        if key not in self._kernels:
            shared: dict[str, Any] = {
                "warps": 16, "logits": logits, "edited": self._scratch.take("sums", torch.float32, *logits.shape),
                "vocabulary": logits.shape[1], "logits_row": logits.stride(0),
                "TOKENS": max(8, min(_TOKENS, power_of_two(logits.shape[1]) // 2)),
            }  # fmt: skip
            buffers: dict[str, Any] = {"drawn": self._draws, "results": self._results, "draws": self._draws}
            self._kernels[key] = (
                Kernel(self._device, edit_logits, **shared, edits=self._edits),
                Kernel(self._device, sample_rows, **shared, **buffers),
            )
        return self._kernels[key]

    def _batches_of_edits(self, draws: Sequence[SampleRequest]) -> Iterator[tuple[int, Words]]:
        """As many rows' edits at a time as the buffer holds. It holds any one row's."""
        batch: list[tuple[int, SampleRequest, Words]] = []
        words = 0
        for row, draw in enumerate(draws):
            if _edits(draw):
                entries = _entries(draw)
                if batch and words + DRAW_WORDS + entries.size > len(self._edits):
                    yield len(batch), _with_headers(batch)
                    batch, words = [], 0
                batch.append((row, draw, entries))
                words += DRAW_WORDS + entries.size
        if batch:
            yield len(batch), _with_headers(batch)


def _edits(draw: SampleRequest) -> bool:
    return draw.allowed is not None or draw.bias_tokens is not None or draw.history is not None


def _table(integers: Sequence[tuple[int, ...]], reals: Sequence[tuple[float, ...]]) -> Words:
    return np.hstack([np.array(integers, np.int32), np.array(reals, np.float32).view(np.int32)])


def _entries(draw: SampleRequest) -> Words:
    """(token, uses in the output or -1 if the history lacks it, bias) for each token that matters."""
    none = np.empty(0, np.int32)
    history, biased, allowed = (
        none if part is None else part for part in (draw.history, draw.bias_tokens, draw.allowed)
    )
    named = np.concatenate([history, biased, allowed])
    size = int(named.max(initial=0)) + 1
    listed, uses, bias = np.zeros(size, bool), np.full(size, -1, np.int32), np.zeros(size, np.float32)
    listed[named if draw.allowed is None else allowed] = True
    uses[history] = 0
    np.add.at(uses, history[draw.prompt_tokens :], np.int32(1))
    if draw.bias_values is not None:
        np.add.at(bias, biased, draw.bias_values)
    tokens = np.flatnonzero(listed).astype(np.int32)
    return np.stack([tokens, uses[tokens], bias[tokens].view(np.int32)], axis=1)


def _with_headers(batch: Sequence[tuple[int, SampleRequest, Words]]) -> Words:
    firsts = itertools.accumulate((entries.size for *_, entries in batch), initial=DRAW_WORDS * len(batch))
    headers = _table(
        [
            (row, first, len(own), draw.allowed is not None)
            for (row, draw, own), first in zip(batch, firsts, strict=False)
        ],
        [(draw.presence_penalty, draw.frequency_penalty, draw.repetition_penalty, 0) for _, draw, _ in batch],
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
