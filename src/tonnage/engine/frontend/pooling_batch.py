"""The inputs of one pooling request, and their results. A few of the inputs at a time are sequences in the core."""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tonnage.core.api.pooling_outputs import PoolingOutput, PoolingRequestOutput
from tonnage.core.errors import TonnageError
from tonnage.core.sequences import Pooling, SequenceInput, SequenceOutput
from tonnage.engine.frontend.pooling_head import Floats, PoolingHead


class Input(NamedTuple):
    """One tokenized text, or pair of texts, of a pooling request."""

    tokens: "array[int]"
    second_text: int | None = None
    cache_salt: str | None = None
    pool_from: int = 0


class PoolingBatch:
    """A pooling request's inputs and results. The tracker writes it; read the results once the request has ended."""

    def __init__(
        self, inputs: Sequence[Input], head: PoolingHead, pooling: Pooling, dimensions: int, activates: bool
    ) -> None:
        self.inputs = inputs
        self.per_token = pooling == "all"
        self.dimensions = dimensions
        self.pooled_lengths = array("i")  # of the inputs that are done
        self.cached_tokens = 0
        self._head = head
        self._pooling = pooling
        self._activates = activates
        self._starts = array("q", itertools.accumulate(map(self.rows_of, inputs), initial=0))
        self._results: Floats | None = None  # made when the first sequence ends; the request has its room by then
        self._running: dict[int, tuple[int, int]] = {}  # by sequence: its input's index, and its length

    @property
    def result_bytes(self) -> int:
        return 4 * self._starts[-1] * self.dimensions

    @property
    def is_complete(self) -> bool:
        return len(self.pooled_lengths) == len(self.inputs)

    def rows_of(self, each: Input) -> int:
        return len(each.tokens) if self.per_token else 1

    def next_input(self, priority: int) -> SequenceInput | None:
        index = len(self.pooled_lengths) + len(self._running)
        if index == len(self.inputs):
            return None
        each = self.inputs[index]
        tokens, stop = each.tokens, len(each.tokens)
        while self._pooling == "last" and stop > 1 and tokens[stop - 1] == self._head.pooler.pad_token:
            stop -= 1
        seq_input = SequenceInput(
            tokens if stop == len(tokens) else tokens[:stop],
            0,
            priority=priority,
            cache_salt=each.cache_salt,
            pooling=self._pooling,
            pool_from=0 if self.per_token else min(each.pool_from, stop - 1),
            second_text=each.second_text if self._head.marks_pairs else None,
        )
        self._running[seq_input.seq_id] = (index, stop)
        return seq_input

    def record(self, output: SequenceOutput) -> None:
        """Apply the head to a finished input's states. Raises TonnageError if the result is not finite."""
        assert output.states is not None
        result = self._head.apply(output.states, self.dimensions, self._activates)
        if not np.isfinite(result).all():
            raise TonnageError("the model's result is not a finite number: check its weights, or give --dtype float32")
        if self._results is None:
            self._results = np.empty((self._starts[-1], self.dimensions), np.float32)
        index, length = self._running.pop(output.seq_id)
        self._results[self._starts[index] : self._starts[index + 1]] = result
        self.pooled_lengths.append(length)
        self.cached_tokens += output.cached_tokens

    def result(self, index: int) -> Floats:
        """A vector, or one for each token."""
        assert self._results is not None
        rows = self._results[self._starts[index] : self._starts[index + 1]]
        return rows if self.per_token else rows.reshape(-1)

    def output(self, request_id: str) -> PoolingRequestOutput[PoolingOutput]:
        """For a request with one input."""
        tokens = self.inputs[0].tokens.tolist()
        return PoolingRequestOutput(request_id, PoolingOutput(self.result(0)), tokens, self.cached_tokens)
