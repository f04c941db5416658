"""The kernel interface on the native module. Tensors are NumPy arrays, so serving on a CPU never imports torch."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tonnage.core.jobs import TokenLogprobs
from tonnage.core.options import FloatType
from tonnage.kernels.cpu.builds import choose_build, load_build
from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import Draw, HostBytes, Mirror, NormWeight, PackedMatrix, PagedCache, Tensor
from tonnage.models.rope import Rope
from tonnage.models.spec import Activation


class CpuBackend:
    def __init__(self, buffers: Mapping[str, int], threads: int, build: str | None = None) -> None:
        build = build or choose_build()
        self.name = f"cpu, {build} build, {threads} thread{'s' * (threads > 1)}"
        self._native = load_build(build)
        self._team = self._native.Team(threads, allocate_host(buffers["thread_scratch"]))
        self._shared_scratch = allocate_host(buffers["shared_scratch"])

    def allocate(self, size_bytes: int) -> Tensor:
        return allocate_host(size_bytes)

    def mirror(self, size_bytes: int) -> Mirror:
        memory = allocate_host(size_bytes)
        return Mirror(memory, memory)

    def send(self, mirror: Mirror, start: int, stop: int) -> None:
        """Both sides are the same memory."""

    fetch = send

    def view(self, buffer: Tensor, dtype: Literal["float32", "int32"]) -> Tensor:
        return buffer.view(dtype)

    def write(self, tensor: Tensor, values: NDArray[np.float32]) -> None:
        tensor[...] = values

    def pack(self, matrix: PackedMatrix, first_row: int, rows: HostBytes, dtype: FloatType) -> None:
        self._team.pack(_packed(self._native, matrix), first_row, rows, self._native.Format[dtype])

    def record(self) -> "CpuRecording":
        return CpuRecording(self._native, self._native.Program(self._team, self._shared_scratch))

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[TokenLogprobs]:
        return list(map(TokenLogprobs._make, self._team.sample(logits, draws)))


class CpuRecording:
    def __init__(self, native: ModuleType, program: Any) -> None:
        self._native, self._program = native, program
        self._in_use: list[object] = []  # the program holds bare addresses

    def __len__(self) -> int:
        return len(self._program)

    def run(self, first: int, last: int) -> None:
        self._program.run(first, last)

    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix) -> None:
        self._add("embed", rows, out, tokens, table)

    def linear(
        self,
        rows: Tensor,
        out: Tensor,
        x: Tensor,
        weight: PackedMatrix,
        *,
        select: Tensor | None = None,
        norm: NormWeight | None = None,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        scale, eps = norm or (None, 0.0)
        function = self._native.Activation[activation or "none"]
        self._add("linear", rows, out, x, select, scale, eps, weight, weight.bias, function, accumulate)

    def angles(self, rows: Tensor, out: Tensor, positions: Tensor, rope: Rope) -> None:
        self._add("angles", rows, out, positions, rope.frequencies, rope.amplitude)

    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor, rope: Rope, cache: PagedCache
    ) -> None:
        self._add("rotate_and_store", queries, keys, values, angles, rope.interleaved, cache)

    def attend(
        self,
        out: Tensor,
        log_sums: Tensor,
        queries: Tensor,
        cache: PagedCache,
        *,
        scale: float,
        window: int | None,
        merge: bool = False,
    ) -> None:
        self._add("attend", out, log_sums, queries, cache, scale, window or 0, merge)

    def _add(self, operation: str, *arguments: object) -> None:
        getattr(self._program, operation)(*map(self._converted, arguments))
        self._in_use.append(arguments)

    def _converted(self, value: object) -> object:
        native = self._native
        if isinstance(value, PackedMatrix):
            return _packed(native, value)
        if isinstance(value, PagedCache):
            tables = (value.span_count, value.spans, value.ranges, value.slots)
            return native.Cache(value.pages, native.Format[value.dtype], value.heads, value.head_dim, *tables)
        return value


def _packed(native: ModuleType, matrix: PackedMatrix) -> object:
    spec = matrix.spec
    return native.Packed(matrix.data, native.Format[matrix.dtype], spec.rows, spec.columns, spec.gated)
