"""The kernel interface on the native module. Tensors are NumPy arrays, so serving on a CPU never imports torch."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tonnage.core.options import FloatType
from tonnage.core.sequences import TokenLogprobs
from tonnage.kernels.cpu.builds import choose_build, load_build
from tonnage.kernels.host_memory import HostCopies, allocate_host
from tonnage.kernels.interface import (
    AwqCodes,
    Codes,
    HostBytes,
    NormWeight,
    PackedMatrix,
    PagedCache,
    PagedState,
    Routes,
    SampleRequest,
    StagedBuffer,
    StepSize,
    Tensor,
    Update,
    require_rms,
)
from tonnage.spec.model import Activation, Routing
from tonnage.spec.rope import Rope
from tonnage.spec.weight_layout import group_columns


class CpuBackend(HostCopies):
    def __init__(self, buffers: Mapping[str, int], threads: int, build: str | None = None) -> None:
        build = build or choose_build()
        self.name = f"cpu, {build} build, {threads} thread{'s' * (threads > 1)}"
        self._native = load_build(build)
        self._pool = self._native.Team(threads, allocate_host(buffers["thread_scratch"]))
        self._shared_scratch = allocate_host(buffers["shared_scratch"])

    def allocate(self, size_bytes: int) -> Tensor:
        return allocate_host(size_bytes)

    def allocate_staged(self, size_bytes: int) -> StagedBuffer:
        memory = allocate_host(size_bytes)
        return StagedBuffer(memory, memory)

    def send(self, staged: StagedBuffer, start: int, stop: int) -> None:
        """Both sides are the same memory."""

    def view(self, buffer: Tensor, dtype: Literal["float32", "int32"]) -> Tensor:
        return buffer.view(dtype)

    def write(self, tensor: Tensor, values: NDArray[np.float32] | NDArray[np.int32]) -> None:
        tensor[...] = values

    def pack(self, matrix: PackedMatrix, first_row: int, rows: HostBytes, dtype: FloatType) -> None:
        self._pool.pack(_packed(self._native, matrix), first_row, rows, self._native.Format[dtype])

    def pack_codes(self, matrix: PackedMatrix, first_row: int, first_word: int, words: Codes) -> None:
        place = (_packed(self._native, matrix), first_row, first_word)
        if isinstance(words, AwqCodes):
            self._pool.pack_awq_codes(*place, *words)
        else:
            self._pool.pack_codes(*place, words)

    def pack_scales(
        self,
        matrix: PackedMatrix,
        first_row: int,
        first_group: int,
        scales: NDArray[np.float32],
        zeros: NDArray[np.float32] | None,
    ) -> None:
        self._pool.pack_scales(_packed(self._native, matrix), first_row, first_group, scales, zeros)

    def sort_columns(self, matrix: PackedMatrix) -> None:
        self._pool.sort_columns(_packed(self._native, matrix))

    def record(self) -> "CpuProgram":
        return CpuProgram(self._native, self._native.Program(self._pool, self._shared_scratch))

    def expect(self, size: StepSize) -> None:
        """The kernels read their sizes from the batch metadata."""

    def sample(
        self, logits: Tensor, draws: Sequence[SampleRequest], drawn: Tensor
    ) -> Callable[[], list[TokenLogprobs]]:
        results = list(map(TokenLogprobs._make, self._pool.sample(logits, draws)))
        drawn[: len(results)] = [result.token for result in results]
        return lambda: results

    def feed(self, tokens: Tensor, drawn: Tensor) -> None:
        tokens[tokens < 0] = drawn[-1 - tokens[tokens < 0]]


class CpuProgram:
    def __init__(self, native: ModuleType, program: Any) -> None:
        self._native, self._program = native, program
        self._in_use: list[object] = []  # the program holds bare addresses
        # The program pauses before the native call of each number. An exchange also takes up a position.
        self._exchanges: list[tuple[int, Tensor, Callable[[int], None]]] = []
        self._exchange_positions: list[int] = []

    def __len__(self) -> int:
        return len(self._program) + len(self._exchanges)

    def run(self, first: int, last: int) -> None:
        before, until = bisect_left(self._exchange_positions, first), bisect_left(self._exchange_positions, last)
        first -= before
        for call, rows, collective in self._exchanges[before:until]:
            self._program.run(first, first := call)
            collective(int(rows[0]))
        self._program.run(first, last - until)

    def prepare(self, hooks: Sequence[int], *, decodes: bool = False) -> None:
        """The kernels are compiled already."""

    def exchange(self, rows: Tensor, collective: Callable[[int], None]) -> None:
        self._exchange_positions.append(len(self))
        self._exchanges.append((len(self._program), rows, collective))

    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix, update: Update = "set") -> None:
        self._add("embed", rows, out, tokens, table, table.spec.parts[0].start, self._native.Update[update])

    def linear(
        self,
        rows: Tensor,
        out: Tensor,
        x: Tensor,
        weight: PackedMatrix,
        *,
        select: Tensor | None = None,
        routes: Routes | None = None,
        norm: NormWeight | None = None,
        activation: Activation | None = None,
        cap: float | None = None,
        update: Update = "set",
    ) -> None:
        require_rms(norm)
        before = (select, *(routes[1:] if routes else (None, None)), *(norm[:2] if norm else (None, 0.0)))
        after = (weight.bias, self._native.Activation[activation or "none"], cap or 0.0, self._native.Update[update])
        self._add("linear", rows, out, x, *before, weight, *after)

    def norm_add(
        self, rows: Tensor, out: Tensor, x: Tensor, *, norm: NormWeight | None = None, scale: float = 1, keep: float = 0
    ) -> None:
        self._add("blend", rows, out, x, *(norm or (None, 0.0, None)), scale, keep)

    def act_and_mul(self, rows: Tensor, out: Tensor, x: Tensor, activation: Activation) -> None:
        self._add("gate", rows, out, x, self._native.Activation[activation])

    def moe_route(self, rows: Tensor, routes: Routes, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        weighing = (routing.score == "sigmoid", routing.normalize, routing.scale)
        grouping = (routing.groups, routing.top_groups, routing.group_best)
        self._add("route", rows, *routes, logits, bias, *weighing, *grouping)

    def moe_combine(self, rows: Tensor, out: Tensor, expert_out: Tensor, routes: Routes, update: Update) -> None:
        self._add("mix", rows, out, expert_out, routes.weights, self._native.Update[update])

    def rope_cos_sin(self, rows: Tensor, out: Tensor, positions: Tensor, lengths: Tensor, rope: Rope) -> None:
        speeds = (rope.frequencies, rope.long_frequencies, rope.short_tokens)
        self._add("angles", rows, out, positions, lengths, *speeds, rope.amplitude)

    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor | None,
        cos_sin: Tensor | None,
        rope: Rope,
        cache: PagedCache,
    ) -> None:
        self._add(
            "rotate_and_store", queries, keys, values, cos_sin if rope.frequencies else None, rope.interleaved, cache
        )

    def linear_attention(self, out: Tensor, qkv: Tensor, state: PagedState, decays: Sequence[float]) -> None:
        out, qkv = (rows.reshape(len(rows), len(decays), -1) for rows in (out, qkv))
        tables = (state.span_count, state.spans, state.slots)
        self._add("recur", out, qkv, decays, state.pages, state.first_head, state.head_bytes, *tables)

    def attend(
        self,
        out: Tensor,
        lse: Tensor,
        queries: Tensor,
        cache: PagedCache,
        *,
        scale: float,
        window: int | None,
        cap: float | None = None,
        merge: bool = False,
        causal: bool = True,
    ) -> None:
        self._add("attend", out, lse, queries, cache, scale, cap or 0.0, window or 0, merge, causal)

    def _add(self, operation: str, *arguments: object) -> None:
        getattr(self._program, operation)(*map(self._converted, arguments))
        self._in_use.append(arguments)

    def _converted(self, value: object) -> object:
        native = self._native
        if isinstance(value, PackedMatrix):
            return _packed(native, value)
        if isinstance(value, PagedCache):
            tables = (value.span_count, value.spans, value.ranges, value.slots)
            return native.Cache(value.pages, native.Format[value.dtype], *value.shape, *tables)
        return value


def _packed(native: ModuleType, matrix: PackedMatrix) -> object:
    spec, quantized = matrix.spec, matrix.spec.quantized
    shape = (spec.outputs, spec.inputs, spec.gated, len(matrix.data))
    codes: str
    codes, zero_points = (quantized.number, quantized.zero_points) if quantized else ("none", False)
    if quantized and quantized.packing is None and codes == "int4":
        codes = "int4_a8"  # the user asked for a loss; a checkpoint's 4-bit weights were made for 16-bit activations
    grouping = (native.Codes[codes], group_columns(spec), zero_points, matrix.order)
    return native.Packed(matrix.data, native.Format[matrix.dtype], *shape, *grouping)
