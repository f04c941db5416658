"""A GGUF model as a source of the original checkpoint's tensors: under their names, and with their rows in order."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_model import GgufModel
from tonnage.core.files.safetensors_header import FLOAT_TYPES, StoredTensor
from tonnage.core.options import FloatType
from tonnage.kernels.interface import HostBytes
from tonnage.models.gguf.formats import FORMATS
from tonnage.models.gguf.tensors import GgufView, Strided, locate_weights
from tonnage.runner.loader.packings.gguf import GgufBlocks, GgufCodes
from tonnage.runner.loader.quantized_module import QuantizedModule, covering
from tonnage.runner.loader.tensor_files import TensorFiles, batches
from tonnage.spec.model import ModelSpec
from tonnage.spec.weights.formats import CodeFormat, Ggml
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_MAX_SKIPPED_ROWS = 16  # between two rows that one read fetches


class GgufCheckpoint:
    """A `TensorSource` in GGUF files. Opening it checks every name, shape and type against the spec."""

    def __init__(self, model: GgufModel, spec: ModelSpec) -> None:
        self._views = locate_weights(model, spec)
        for matrix in (matrix for matrix in spec.matrices if matrix.kept_as == "stored"):
            for part in matrix.parts:
                tensor = self._views[f"{part.module}.weight"].tensor
                planned = part.quantized.number if part.quantized and part.quantized.packing else None
                if planned != (FORMATS[tensor.type.name].number if tensor.type.name in FORMATS else None):
                    raise InputError(f"{tensor.path} was replaced after the plan was made: start again")
        stored = (view.tensor for view in self._views.values())
        self._files = TensorFiles(
            model.name, {t.name: StoredTensor(t.path, t.type.name, t.shape, t.offset, t.size_bytes) for t in stored}
        )

    def dtype(self, name: str) -> FloatType:
        return FLOAT_TYPES[self._locate(name)[0].tensor.type.name]

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        view = self._locate(name)[0]
        row_bytes = view.tensor.bytes_of(view.columns)
        rows = covering(range(offset, offset + len(into)), row_bytes)
        data, buffer = np.empty((len(rows), row_bytes), np.uint8), np.empty(len(rows) * row_bytes, np.uint8)
        for first, piece in self.read_rows(name, rows, range(row_bytes), row_bytes, buffer):
            data[first : first + len(piece)] = piece
        into[:] = data.ravel()[offset % row_bytes :][: len(into)]
        if view.undo == "plus_one":
            into.view(np.float32)[:] -= 1
        elif view.undo == "negative_exp":
            with np.errstate(divide="ignore", invalid="ignore"):  # a decay of 0 has the logarithm -inf, and works
                into.view(np.float32)[:] = np.log(-into.view(np.float32))

    def read_rows(
        self, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
    ) -> Iterator[tuple[int, HostBytes]]:
        view, expert_start = self._locate(name)
        if view.is_in_order:
            start = expert_start + view.rows[0].start
            stored = range(start + rows.start, start + rows.stop)
            yield from self._files.read_rows(view.tensor.name, stored, within, row_bytes, buffer)
            return
        for first, some in batches(rows, row_bytes):
            stored_rows = expert_start + _indices(view.rows)[some.start : some.stop]
            piece = self._gather(view.tensor.name, stored_rows, row_bytes)
            if view.column_runs:
                runs = _indices((view.column_runs,))
                piece = piece.reshape(len(some), len(runs), -1).take(runs, 1).reshape(len(some), -1)
            yield first, piece[:, within.start : within.stop]

    def quantized(self, matrix: Matrix, part: ModuleSlice) -> QuantizedModule | None:
        tensor = self._locate(f"{part.module}.weight")[0].tensor
        stored, read_rows = FORMATS.get(tensor.type.name), functools.partial(self.read_rows, f"{part.module}.weight")
        if isinstance(stored, Ggml):
            return GgufBlocks(part.module, stored, part.module_rows, matrix.module_columns, tensor, read_rows)
        if isinstance(stored, CodeFormat):
            return GgufCodes(part.module, stored, part.module_rows, matrix.module_columns, tensor, read_rows)
        return None

    def stamps(self) -> dict[Path, tuple[int, ...]]:
        return self._files.stamps()

    def close(self) -> None:
        self._files.close()

    def _locate(self, name: str) -> tuple[GgufView, int]:
        """The tensor's view, and the file's first row of its expert."""
        if expert := _EXPERT.search(name):
            view = self._views[_EXPERT.sub("{}", name)]
            return view, int(expert[0]) * view.stored_rows
        return self._views[name], 0

    def _gather(self, name: str, rows: NDArray[np.intp], row_bytes: int) -> HostBytes:
        """These rows of a stored tensor, with one read for each cluster of them."""
        places = rows.argsort()
        ascending, gathered = rows[places], np.empty((len(rows), row_bytes), np.uint8)
        gaps = np.flatnonzero(np.diff(ascending) > _MAX_SKIPPED_ROWS) + 1
        for start, stop in itertools.pairwise([0, *gaps.tolist(), len(rows)]):
            first, last = int(ascending[start]), int(ascending[stop - 1])
            cluster = np.empty((last - first + 1, row_bytes), np.uint8)
            self._files.read(name, first * row_bytes, cluster.ravel())
            gathered[places[start:stop]] = cluster[ascending[start:stop] - first]
        return gathered


@functools.lru_cache(8)
def _indices(sections: Sequence[Strided]) -> NDArray[np.intp]:
    each = (start + np.tensordot(strides, np.indices(shape), 1).ravel() for start, shape, strides in sections)
    return np.concatenate(list(each))
