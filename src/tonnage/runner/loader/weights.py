"""Streams weights from a checkpoint into their final, packed places. There are never two copies."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tonnage.core.options import FloatType
from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import Backend, HostBytes, PackedMatrix, Tensor
from tonnage.layers.graph_builder import Weights
from tonnage.planner.plan import RankPlan
from tonnage.runner.loader.checkpoint import TensorSource, read_float32
from tonnage.runner.loader.kv_scales import read_kv_scales
from tonnage.runner.loader.quantized_module import Floats, QuantizedModule
from tonnage.runner.loader.tensor_files import as_float32
from tonnage.runner.offload.weight_stream import WeightStream
from tonnage.spec.lora import low_ranks
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import Moe
from tonnage.spec.weights.layout import bundle_bytes, float_type, matrix_sections, spare_bytes, weight_bytes
from tonnage.spec.weights.tensors import FLOAT_BYTES, Matrix, ModuleSlice, Vector, Weight


class Loader:
    """The weight loader: it reads a rank's shard of each weight, and has the back end pack it."""

    def __init__(self, spec: ModelSpec, plan: RankPlan, backend: Backend, source: TensorSource) -> None:
        self._spec, self._plan, self._backend, self._source = spec, plan, backend, source
        self._buffer = allocate_host(plan.buffers["load"])
        self._weights = Weights({}, {}, {}, low_ranks(spec, plan.layers), read_kv_scales(source, spec, plan))

    def load(self, stream: WeightStream | None, advance: Callable[[int], None], *, repack: bool = True) -> Weights:
        """Reports the bytes of each bundle to `advance` when it is in place. `repack` allows a library's layout."""
        spec, layers = self._spec, self._plan.layers
        last = layers.stop == len(spec.layers)
        bundles: list[tuple[int | None, list[Weight]]] = [(None, [*spec.final_norm.vectors, spec.head])] if last else []
        if layers.start == 0:
            first = spec.input_weights(embedding_resident=self._plan.embedding_resident, holds_head=last)
            bundles.append((None, list(first)))
        offloaded = self._plan.experts.layers if self._plan.experts else ()
        for index in layers:
            layer_spec = spec.layers[index]
            bundles.append((index, list(layer_spec.dense_weights if index in offloaded else layer_spec.weights)))

        memory, offset = self._backend.allocate(self._plan.buffers["weights"]), 0
        with self._backend.populating(memory):
            for layer, weights in bundles:
                size = bundle_bytes(weights, spec.dtype)
                if stream and layer is not None and layer in self._plan.streamed_layers:
                    self._load_bundle(weights, stream.blank_buffer(layer))
                    stream.save(layer, size)
                else:
                    self._load_bundle(weights, memory[offset : offset + size])
                    if repack:
                        self._repack(weights)
                    offset += size
                advance(size)
        return self._weights

    def load_expert(self, moe: Moe, index: int, backend: Backend, place: Tensor) -> None:
        """Pack one routed expert as a bundle, in zeroed memory of a back end that may not be the rank's own."""
        loader = copy.copy(self)
        loader._backend = backend
        for packed in placed_matrices([m.expert(index) for m in moe.expert_matrices], place, self._spec.dtype, backend):
            loader._load_expert(packed)

    def embed(self, table: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        """Look tokens up in the checkpoint itself, for a table that is not resident."""
        max_rows = max(1, len(self._buffer) // (4 * table.columns))  # rows in a copy: all of a decode step's
        for first in range(0, len(tokens), max_rows):
            rows = self._look_up(table, tokens[first : first + max_rows])
            self._backend.write(out[first : first + len(rows)], rows)

    def _look_up(self, table: Matrix, tokens: Sequence[int]) -> Floats:
        if module := self._source.quantized(table, table.parts[0]):
            return module.look_up(tokens, _columns(table), self._buffer)
        rows = [
            as_float32(row[0], dtype)
            for token in tokens
            for _, row, dtype in self._read_floats(table, table.parts[0], range(token, token + 1))
        ]
        return np.stack(rows)

    def _load_bundle(self, weights: Iterable[Weight], memory: Tensor) -> None:
        offset = 0
        for weight in weights:
            place = memory[offset : offset + weight_bytes(weight, self._spec.dtype)]
            offset += len(place)
            if isinstance(weight, Matrix):
                self._weights.matrices[weight] = self._load_matrix(weight, place)
            else:
                self._load_vector(weight, place)

    def _repack(self, weights: Iterable[Weight]) -> None:
        """Not for streamed layers, which take turns in their buffers, nor for tables, whose rows are looked up."""
        matrices = self._weights.matrices
        for weight in weights:
            if isinstance(weight, Matrix) and weight not in self._spec.tables:
                matrices[weight] = self._backend.repack(matrices[weight])

    def _load_vector(self, vector: Vector, place: Tensor) -> None:
        values = np.full(vector.size, vector.offset, np.float32)
        if vector.stored:
            stored = read_float32(self._source, vector.name, vector.stored_shape)
            if vector.rows:
                stored = np.concatenate([stored[rows.start : rows.stop] for rows in vector.rows]).T
            values += np.float32(vector.factor) * stored.ravel()
        self._weights.vectors[vector] = self._backend.view(place, "float32")[: vector.size]
        self._backend.write(self._weights.vectors[vector], values)
        if vector.size == 1:
            self._weights.scalars[vector] = float(values[0])

    def _load_matrix(self, matrix: Matrix, place: Tensor) -> PackedMatrix:
        (grouped,) = placed_matrices([matrix], place, self._spec.dtype, self._backend)
        for index in range(matrix.count):
            tensors = (grouped.data, grouped.bias, grouped.order)
            data, bias, order = (t if t is None else t[index : index + 1] for t in tensors)
            self._load_expert(PackedMatrix(matrix.expert(index), grouped.dtype, data, bias, order))
        return grouped

    def _load_expert(self, packed: PackedMatrix) -> None:
        matrix, first_row = packed.spec, 0
        for part in matrix.parts:
            rows = range(part.start, part.start + part.rows)
            if packed.bias is not None:
                values = read_float32(self._source, f"{part.module}.bias", (part.rows,), part.start)
                self._backend.write(packed.bias[0, first_row : first_row + part.rows], values)
            if matrix.quantized and (module := self._source.quantized(matrix, part)):
                self._load_codes(packed, first_row, module, rows)
            else:
                self._load_floats(packed, first_row, part, rows)
            first_row += part.rows
        if packed.order is not None:
            self._backend.sort_columns(packed)

    def _load_codes(self, packed: PackedMatrix, first_row: int, module: QuantizedModule, rows: range) -> None:
        group_of_column = module.group_of_column()  # which also checks it
        if packed.order is not None:
            self._backend.write(packed.order[0], group_of_column.argsort(kind="stable").astype(np.int32))
        for tile in module.tiles(rows, _columns(packed.spec), self._buffer):
            self._backend.pack_tile(packed, tile._replace(row=first_row + tile.row))

    def _load_floats(self, packed: PackedMatrix, first_row: int, part: ModuleSlice, rows: range) -> None:
        pieces = self._read_floats(packed.spec, part, rows)
        if packed.spec.transposed:  # one head's share, which is small
            values = np.concatenate([as_float32(piece, dtype) for _, piece, dtype in pieces])
            self._backend.pack(packed, 0, values.T.ravel().view(np.uint8), "fp32")
            return
        for row, piece, dtype in pieces:
            self._backend.pack(packed, first_row + row, piece.ravel(), dtype)

    def _read_floats(
        self, matrix: Matrix, part: ModuleSlice, rows: range
    ) -> Iterator[tuple[int, HostBytes, FloatType]]:
        """Pieces of [row, byte], each with its first index and its type."""
        columns, name = _columns(matrix), f"{part.module}.weight"
        if module := self._source.quantized(matrix, part):
            for row, values in module.floats(rows, columns, self._buffer):
                yield row, values.view(np.uint8), "fp32"
            return
        dtype = self._source.dtype(name)
        size = FLOAT_BYTES[dtype]
        within, row_bytes = range(columns.start * size, columns.stop * size), matrix.module_columns * size
        for row, piece in self._source.read_rows(name, rows, within, row_bytes, self._buffer):
            yield row, piece, dtype


def placed_matrices(
    matrices: Iterable[Matrix], memory: Tensor, dtype: FloatType, backend: Backend
) -> Iterator[PackedMatrix]:
    """The matrices as they lie one after another in this memory, whatever it holds."""
    for matrix in matrices:
        data_bytes, bias_bytes, order_bytes = matrix_sections(matrix, dtype)
        place, memory = memory[: weight_bytes(matrix, dtype)], memory[weight_bytes(matrix, dtype) :]
        bias = order = None
        if bias_bytes:
            bias = backend.view(place[data_bytes:], "float32")[: matrix.count * matrix.outputs]
        if order_bytes:
            order = backend.view(place[-order_bytes:], "int32")[: matrix.count * matrix.inputs]
        values = place[: data_bytes - spare_bytes(matrix)]
        data, bias, order = (t if t is None else t.reshape(matrix.count, -1) for t in (values, bias, order))
        yield PackedMatrix(matrix, float_type(matrix, dtype), data, bias, order, room=place[:data_bytes])


def _columns(matrix: Matrix) -> range:
    return range(matrix.first_column, matrix.first_column + matrix.columns)
