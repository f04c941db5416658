"""Streams weights from a checkpoint into their final, packed places. There are never two copies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import Backend, PackedMatrix, Tensor
from tonnage.layers.frame import Weights
from tonnage.models.spec import ModelSpec
from tonnage.models.weights import FLOAT_BYTES, Matrix, Part, Weight
from tonnage.planner.plan import RankPlan
from tonnage.planner.weights import bundle_bytes, float_type, matrix_sections, weight_bytes
from tonnage.runner.checkpoint import TensorSource, as_float32, read_rows
from tonnage.runner.weight_stream import WeightStream


class Loader:
    def __init__(self, spec: ModelSpec, plan: RankPlan, backend: Backend, source: TensorSource) -> None:
        self._spec, self._plan, self._backend, self._source = spec, plan, backend, source
        self._buffer = allocate_host(plan.buffers["load"])
        self._weights = Weights({}, {})

    def load(self, stream: WeightStream | None, advance: Callable[[int], None]) -> Weights:
        """Reports the bytes of each bundle to `advance` when it is in place."""
        spec = self._spec
        bundles: list[tuple[int | None, list[Weight]]] = [(None, [spec.final_norm.scale, spec.head])]
        if self._plan.embedding_resident and not spec.tied:
            bundles.append((None, [spec.embedding]))
        bundles += [(index, list(layer.weights)) for index, layer in enumerate(spec.layers)]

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
                vector = self._weights.vectors[weight] = self._backend.view(place, "float32")[: weight.size]
                self._backend.write(vector, self._read_vector(weight.name, 0, weight.size) + np.float32(weight.offset))

    def _load_matrix(self, matrix: Matrix, place: Tensor) -> PackedMatrix:
        data_bytes, bias_bytes, order_bytes = matrix_sections(matrix, self._spec.dtype)
        bias = order = None
        if bias_bytes:
            bias = self._backend.view(place[data_bytes:], "float32")[: matrix.count * matrix.outputs]
        if order_bytes:
            order = self._backend.view(place[-order_bytes:], "int32")[: matrix.count * matrix.inputs]
        tensors = [t if t is None else t.reshape(matrix.count, -1) for t in (place[:data_bytes], bias, order)]
        stack = PackedMatrix(matrix, float_type(matrix, self._spec.dtype), *tensors)
        for index in range(matrix.count):
            data, bias, order = (t if t is None else t[index : index + 1] for t in tensors)
            self._load_member(replace(stack, spec=matrix.member(index), data=data, bias=bias, order=order))
        return stack

    def _load_member(self, packed: PackedMatrix) -> None:
        first_row = 0
        for part in packed.spec.parts:
            if packed.bias is not None:
                values = self._read_vector(f"{part.module}.bias", part.start, part.rows)
                self._backend.write(packed.bias[0, first_row : first_row + part.rows], values)
            self._load_floats(packed, part, first_row)
            first_row += part.rows

    def _load_floats(self, packed: PackedMatrix, part: Part, first_row: int) -> None:
        matrix, name = packed.spec, f"{part.module}.weight"
        dtype = self._source.dtype(name)
        size = FLOAT_BYTES[dtype]
        rows = range(part.start, part.start + part.rows)
        row_bytes = range(matrix.first_column * size, (matrix.first_column + matrix.columns) * size)
        pieces = read_rows(self._source, name, rows, row_bytes, matrix.module_columns * size, self._buffer)
        if matrix.transposed:  # one head's share, which is small
            values = np.concatenate([as_float32(piece, dtype) for _, piece in pieces])
            self._backend.pack(packed, 0, values.T.ravel().view(np.uint8), "fp32")
            return
        for row, piece in pieces:
            self._backend.pack(packed, first_row + row, piece.ravel(), dtype)

    def _read_vector(self, name: str, start: int, size: int) -> NDArray[np.float32]:
        dtype = self._source.dtype(name)
        data = np.empty(size * FLOAT_BYTES[dtype], np.uint8)
        self._source.read(name, start * FLOAT_BYTES[dtype], data)
        return as_float32(data, dtype)
