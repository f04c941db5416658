"""The host's side of sampling on the GPU: it describes the requests to the kernels, and reads their results."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.sequences import TokenLogprobs
from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Scratch, Uploads, power_of_two
from tonnage.kernels.cuda.sampling import sampler_kernels
from tonnage.kernels.cuda.scratch import (
    EDIT_WORDS,
    GROUP_TOKENS,
    MAX_ALTERNATIVES,
    RESULT_WORDS,
    candidate_groups,
    summary_words,
)
from tonnage.kernels.interface import SampleRequest

Words = NDArray[np.int32]
Results = Callable[[], list[TokenLogprobs]]

_TOKENS = 4096  # at a time: two 16-byte loads for each thread of 16 warps
_FED_TOKENS = 128
_UNREAD_BATCHES = 4  # with more than these under way, the oldest is read to make room


class _Edit(NamedTuple):
    """The changes to one row of logits, as `edit_logits` reads them."""

    row: int
    lengths: tuple[int, int, int, int]
    penalties: tuple[float, float, float]
    words: Words


class _Kernels(NamedTuple):
    """The kernels for one buffer of logits, in the order in which they run."""

    editing: Kernel
    narrowing: tuple[Kernel, Kernel] | None  # to candidates
    sampling: Kernel
    blocks: int  # of tokens in a row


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
        self._kernels: dict[tuple[int, ...], _Kernels] = {}
        self._feeding = Kernel(
            device,
            sampler_kernels.feed_tokens,
            tokens=self._requests,
            sampled=self._requests,
            count=0,
            TOKENS=_FED_TOKENS,
        )

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest], sampled: torch.Tensor) -> Results:
        key, vocabulary = (logits.data_ptr(), logits.stride(0), *logits.shape), logits.shape[1]
        if key not in self._kernels:
            self._kernels[key] = self._compile(logits)
        editing, narrowing, sampling, blocks = self._kernels[key]
        for count, words in self._batches_of_edits(requests, vocabulary):
            self._uploads.send(self._edits[: len(words)], words)
            editing.start((count, blocks, 1))
        settings = _table(
            [
                (request.target, min(request.top_count, MAX_ALTERNATIVES, vocabulary), _edits(request), request.top_k)
                for request in requests
            ],
            [(request.uniform, request.temperature, request.top_p, request.min_p) for request in requests],
        )
        self._uploads.send(self._requests[: settings.size], settings)
        if narrowing:
            narrowing[0].start((len(requests), blocks, 1))
            narrowing[1].start((len(requests), 1, 1))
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

    def _compile(self, logits: torch.Tensor) -> _Kernels:
        device, (rows, vocabulary) = self._device, logits.shape
        tokens = max(GROUP_TOKENS, min(_TOKENS, power_of_two(vocabulary) // 2))
        room = self._scratch.take("sums", torch.float32, rows * (summary_words(vocabulary) + vocabulary))
        shared: dict[str, Any] = {
            "logits": logits, "edited": room[rows * summary_words(vocabulary) :],
            "vocabulary": vocabulary, "logits_row": logits.stride(0),
        }  # fmt: skip
        editing = Kernel(device, sampler_kernels.edit_logits, warps=16, **shared, edits=self._edits, TOKENS=tokens)
        shared |= {"requests": self._requests, "summaries": None, "summary_row": summary_words(vocabulary)}
        narrowing = None
        if device.choice.uses("sampling", "triton_candidates"):
            shared["summaries"], groups = room, max(2, power_of_two(ceil_div(vocabulary, GROUP_TOKENS)))
            sizes: dict[str, Any] = {"GROUPS": groups, "CHOSEN": candidate_groups(vocabulary)}
            narrowing = (
                Kernel(device, sampler_kernels.summarize_groups, warps=8, **shared, TOKENS=tokens),
                Kernel(device, sampler_kernels.sample_candidates, warps=16, **shared, **sizes),
            )
        outputs: dict[str, Any] = {"sampled": self._requests, "results": self._results}
        sampling = Kernel(device, sampler_kernels.sample_rows, warps=16, **shared, **outputs, TOKENS=tokens)
        return _Kernels(editing, narrowing, sampling, ceil_div(vocabulary, tokens))

    def _batches_of_edits(self, requests: Sequence[SampleRequest], vocabulary: int) -> Iterator[tuple[int, Words]]:
        """As many rows' edits at a time as the buffer holds. It holds any one row's."""
        batch: list[_Edit] = []
        words = 0
        for row, request in enumerate(requests):
            if _edits(request):
                edit = _edit(row, request, vocabulary)
                if batch and words + EDIT_WORDS + len(edit.words) > len(self._edits):
                    yield len(batch), _with_headers(batch)
                    batch, words = [], 0
                batch.append(edit)
                words += EDIT_WORDS + len(edit.words)
        if batch:
            yield len(batch), _with_headers(batch)


def _edits(request: SampleRequest) -> bool:
    return request.mask is not None or request.bias_tokens is not None or request.history is not None


def _table(integers: Sequence[tuple[int, ...]], reals: Sequence[tuple[float, ...]]) -> Words:
    return np.hstack([np.array(integers, np.int32), np.array(reals, np.float32).view(np.int32)])


def _edit(row: int, request: SampleRequest, vocabulary: int) -> _Edit:
    """The device counts a history. One that is longer than the vocabulary is counted here, so that it fits."""
    parts = (request.mask, request.bias_tokens, request.bias_values, request.history)
    mask, biased, biases, history = (np.empty(0, np.int32) if part is None else part.view(np.int32) for part in parts)
    mask, prompt_tokens = mask[: ceil_div(vocabulary, 32)], request.prompt_tokens
    if len(history) > vocabulary:
        counts = np.bincount(history[prompt_tokens:], minlength=vocabulary).astype(np.int32)
        counts[history[:prompt_tokens]] |= sampler_kernels.IN_PROMPT
        history, prompt_tokens = counts, -1
    lengths = (-1 if request.mask is None else len(mask), len(biased), len(history), prompt_tokens)
    penalties = (request.presence_penalty, request.frequency_penalty, request.repetition_penalty)
    return _Edit(row, lengths, penalties, np.concatenate([mask, biased, biases, history]))


def _with_headers(batch: Sequence[_Edit]) -> Words:
    firsts = itertools.accumulate((len(edit.words) for edit in batch), initial=EDIT_WORDS * len(batch))
    integers = [(edit.row, first, *edit.lengths) for edit, first in zip(batch, firsts, strict=False)]
    headers = _table(integers, [edit.penalties for edit in batch])
    return np.concatenate([headers.ravel(), *(edit.words for edit in batch)])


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
