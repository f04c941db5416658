"""The self-test's reference: the reference back end on the pattern of the weights, never on a packed matrix."""

from dataclasses import replace

import torch

from tonnage.kernels.interface import PackedMatrix, Tensor
from tonnage.kernels.reference.backend import ReferenceBackend
from tonnage.kernels.reference.program import ReferenceProgram
from tonnage.layers.graph_builder import Weights
from tonnage.selftest.weights import PatternWeights
from tonnage.spec.weights.tensors import Matrix


class Oracle(ReferenceBackend):
    """A reference back end that multiplies by one period of each matrix's rows, and repeats the outputs."""

    def __init__(self, source: PatternWeights) -> None:
        self._source = source

    def record(self) -> ReferenceProgram:
        return _Program(self._source)


def on_host(weights: Weights) -> Weights:
    """The weights as the oracle takes them: the vectors and the biases, and for a matrix's data, its experts' specs."""

    def copied(tensor: Tensor) -> Tensor:
        return None if tensor is None else tensor.to("cpu", copy=True)

    matrices = {
        matrix: PackedMatrix(matrix, packed.dtype, experts_of(matrix), copied(packed.bias), None)
        for matrix, packed in weights.matrices.items()
    }
    return replace(weights, matrices=matrices, vectors={key: copied(value) for key, value in weights.vectors.items()})


def experts_of(matrix: Matrix) -> list[Matrix]:
    """The slots of adapters all name one module, so each takes it from another row on."""
    parts = (part if part.stride or "{}" in part.module else replace(part, stride=1) for part in matrix.parts)
    return list(map(replace(matrix, parts=tuple(parts)).expert, range(matrix.count)))


def values_of(source: PatternWeights, matrix: Matrix, places: torch.Tensor | None = None) -> torch.Tensor:
    """[row, column] of a matrix that is not grouped; with `places`, only those rows of its one part."""
    pieces = []
    for part in matrix.parts:
        numbers = part.start + (torch.arange(part.rows) if places is None else places)
        pattern, in_period, gains = source.rows(matrix, part, numbers.long().numpy())
        pieces.append(torch.from_numpy(pattern.values[in_period, _columns(matrix)] * gains[:, None]))
    return torch.cat(pieces)


class _Program(ReferenceProgram):
    def __init__(self, source: PatternWeights) -> None:
        super().__init__()
        self._source = source

    def look_up(self, table: PackedMatrix, places: torch.Tensor) -> torch.Tensor:
        return values_of(self._source, table.data[0], places)

    def multiply(self, x: torch.Tensor, weight: PackedMatrix, expert: int) -> torch.Tensor:
        if not len(x):
            return x.new_empty(0, weight.spec.outputs)
        matrix, outputs = weight.data[expert], []
        if matrix.transposed:  # one head's share, which is small
            return x @ values_of(self._source, matrix)
        for part in matrix.parts:
            pattern, places, gains = self._source.rows(matrix, part, range(part.start, part.start + part.rows))
            period = x @ torch.from_numpy(pattern.values[:, _columns(matrix)]).T
            outputs.append(period[:, torch.from_numpy(places)] * torch.from_numpy(gains))
        return torch.cat(outputs, 1)


def _columns(matrix: Matrix) -> slice:
    return slice(matrix.first_column, matrix.first_column + matrix.columns)
