"""Gathers a pooling sequence's final states as its chunks are computed."""

import numpy as np
from numpy.typing import NDArray

from tonnage.core.sequences import SequenceInput


class PooledStates:
    def __init__(self, seq_input: SequenceInput, hidden_size: int) -> None:
        self._tokens, self._averages, self._taken = (
            len(seq_input.prompt) - seq_input.pool_from,
            seq_input.pooling == "mean",
            0,
        )
        self.states = np.zeros((self._tokens if seq_input.pooling == "all" else 1, hidden_size), np.float32)

    def take(self, rows: NDArray[np.float32]) -> None:
        if self._averages:
            self.states += rows.sum(axis=0) / self._tokens
        else:
            self.states[self._taken : self._taken + len(rows)] = rows
        self._taken += len(rows)
