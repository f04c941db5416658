"""Streams weights from a checkpoint into their final, packed places. There are never two copies."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import Backend, NormWeight, PackedMatrix, Tensor
from tonnage.layers.frame import Weights
from tonnage.models.spec import FLOAT_BYTES, Matrix, ModelSpec, Weight
from tonnage.planner.plan import Plan
from tonnage.planner.weights import bundle_bytes, packed_bytes, weight_bytes
from tonnage.runner.checkpoint import TensorSource, as_float32
from tonnage.runner.weight_stream import WeightStream


class Loader:
    def __init__(self, spec: ModelSpec, plan: Plan, backend: Backend, source: TensorSource) -> None:
        self._spec, self._plan, self._backend, self._source = spec, plan, backend, source
        self._buffer = allocate_host(plan.buffers["load"])
        self._weights = Weights({}, {})

    def load(self, stream: WeightStream | None, advance: Callable[[int], None]) -> Weights:
        """Reports the bytes of each bundle to `advance` when it is in place."""
        spec = self._spec
        bundles: list[tuple[int | None, list[Weight]]] = [(None, [spec.final_norm, spec.head])]
        if self._plan.embedding_resident and not spec.tied:
            bundles.append((None, [spec.embedding]))
        bundles += [(index, list(layer.weights())) for index, layer in enumerate(spec.layers)]

        memory, offset = self._backend.allocate(self._plan.buffers["weights"]), 0
        for layer, weights in bundles:
            size = bundle_bytes(weights, spec.dtype)
            if stream and layer is not None and layer in self._plan.streamed_layers:
                self._load_bundle(weights, stream.blank_buffer(layer))
                stream.save(layer, size)
            else:
                self._load_bundle(weights, memory[offset : (offset := offset + size)])
            advance(size)
        return self._weights

    def embed(self, tokens: Sequence[int], out: Tensor) -> None:
        """Look tokens up in the checkpoint itself, for a table that is not resident."""
        name = f"{self._spec.embedding.parts[0].module}.weight"
        dtype = self._source.dtype(name)
        row = self._buffer[: self._spec.hidden_size * FLOAT_BYTES[dtype]]
        for index, token in enumerate(tokens):
            self._source.read(name, token * len(row), row)
            self._backend.write(out[index], as_float32(row, dtype))

    def _load_bundle(self, weights: Iterable[Weight], memory: Tensor) -> None:
        offset = 0
        for weight in weights:
            place = memory[offset : (offset := offset + weight_bytes(weight, self._spec.dtype))]
            if isinstance(weight, Matrix):
                self._weights.matrices[weight] = self._load_matrix(weight, place)
            else:
                scale = self._read_vector(f"{weight.module}.weight", weight.size) + np.float32(weight.offset)
                self._weights.norms[weight] = NormWeight(self._place_vector(place, scale), weight.eps)

    def _load_matrix(self, matrix: Matrix, place: Tensor) -> PackedMatrix:
        size, bias = packed_bytes(matrix, self._spec.dtype), None
        if matrix.bias:
            values = np.concatenate([self._read_vector(f"{part.module}.bias", part.rows) for part in matrix.parts])
            bias = self._place_vector(place[size:], values)
        packed, first_row = PackedMatrix(matrix, self._spec.dtype, place[:size], bias), 0
        for part in matrix.parts:
            name = f"{part.module}.weight"
            dtype = self._source.dtype(name)
            row_bytes = matrix.columns * FLOAT_BYTES[dtype]
            piece_rows = len(self._buffer) // row_bytes
            for row in range(0, part.rows, piece_rows):
                piece = self._buffer[: min(piece_rows, part.rows - row) * row_bytes]
                self._source.read(name, row * row_bytes, piece)
                self._backend.pack(packed, first_row + row, piece, dtype)
            first_row += part.rows
        return packed

    def _read_vector(self, name: str, size: int) -> NDArray[np.float32]:
        dtype = self._source.dtype(name)
        data = np.empty(size * FLOAT_BYTES[dtype], np.uint8)
        self._source.read(name, 0, data)
        return as_float32(data, dtype)

    def _place_vector(self, place: Tensor, values: NDArray[np.float32]) -> Tensor:
        vector = self._backend.view(place, "float32")[: len(values)]
        self._backend.write(vector, values)
        return vector
