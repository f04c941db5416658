"""The end of a pooling model's step, in place of the LM head."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.graph_builder import Weights
from tonnage.spec.model import ModelSpec


class FinalStates:
    """Applies the final norm, and copies the hidden states of the pooled rows to the host."""

    def __init__(
        self, spec: ModelSpec, backend: Backend, weights: Weights, rows: Tensor, hidden_states: Tensor
    ) -> None:
        self._backend, self._hidden_states, self._norm = backend, hidden_states, backend.record()
        self._norm.norm_add(rows, hidden_states, hidden_states, norm=weights.norm(spec.final_norm))
        self._norm.prepare([])

    def launch(self, rows: list[int]) -> Callable[[], NDArray[np.float32]]:
        """The rows are in order. Returns a function that waits for their states."""
        self._norm.run(0, len(self._norm))
        read = self._backend.read(self._hidden_states[: rows[-1] + 1])
        return read if len(rows) == rows[-1] + 1 else lambda: read()[rows]
