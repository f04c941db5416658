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
    L2_EPS,
    DeltaInputs,
    Expansion,
    HostBytes,
    NormWeight,
    PackedMatrix,
    PagedCache,
    PagedState,
    Routes,
    SampleRequest,
    ScanInputs,
    StagedBuffer,
    StepSize,
    Tensor,
    Update,
    require_rms,
)
from tonnage.kernels.weight_tiles import CodesByColumn, WeightTile
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu, Routing
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.formats import Ggml
from tonnage.spec.weights.layout import group_columns


class CpuBackend(HostCopies):
    """The `Backend` for CPUs: one build of the native kernels, and its thread pool."""

    def __init__(self, buffers: Mapping[str, int], threads: int, build: str | None = None) -> None:
        build = build or choose_build()
        self.name = f"cpu, {build} build, {threads} {'threads' if threads > 1 else 'thread'}"
        self._native = load_build(build)
        self._pool = self._native.ThreadPool(threads, allocate_host(buffers["thread_scratch"]))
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
        self._pool.pack(_native_matrix(self._native, matrix), first_row, rows, self._native.Format[dtype])

    def pack_tile(self, matrix: PackedMatrix, tile: WeightTile) -> None:
        packed, (plane, row, item, values) = _native_matrix(self._native, matrix), tile
        if isinstance(values, CodesByColumn):
            self._pool.pack_codes_by_column(
                packed, row, item, values.octets, values.places, values.skipped, values.rows
            )
        elif plane == "codes":
            self._pool.pack_codes(packed, row, item, values)
        elif plane == "blocks":
            self._pool.pack_blocks(packed, row, item, values)
        elif plane == "row_scales":
            self._pool.pack_row_scales(packed, row, values)
        elif values.dtype == np.uint8:
            self._pool.pack_scale_bytes(packed, row, item, values)
        else:
            self._pool.pack_scales(packed, row, item, values, plane == "zeros")

    def sort_columns(self, matrix: PackedMatrix) -> None:
        self._pool.sort_columns(_native_matrix(self._native, matrix))

    def repack(self, matrix: PackedMatrix) -> PackedMatrix:
        return matrix

    def record(self) -> "CpuProgram":
        return CpuProgram(self._native, self._native.Program(self._pool, self._shared_scratch))

    def expect(self, size: StepSize) -> None:
        """The kernels read their sizes from the batch metadata."""

    def sample(
        self, logits: Tensor, requests: Sequence[SampleRequest], sampled: Tensor
    ) -> Callable[[], list[TokenLogprobs]]:
        results = list(map(TokenLogprobs._make, self._pool.sample(logits, requests)))
        sampled[: len(results)] = [result.token for result in results]
        return lambda: results

    def feed(self, tokens: Tensor, sampled: Tensor) -> None:
        tokens[tokens < 0] = sampled[-1 - tokens[tokens < 0]]


class CpuProgram:
    """A `Program` of native operations, which the thread pool runs with no Python between them."""

    def __init__(self, native: ModuleType, program: Any) -> None:
        self._native, self._program = native, program
        self._in_use: list[object] = []  # the program holds bare addresses
        # An exchange runs in Python, before the native call of its number. It also takes up a position.
        self._exchanges: list[tuple[int, Tensor, Callable[[int], None]]] = []
        self._exchange_positions: list[int] = []

    def __len__(self) -> int:
        return len(self._program) + len(self._exchanges)

    def run(self, first: int, last: int) -> None:
        before, until = bisect_left(self._exchange_positions, first), bisect_left(self._exchange_positions, last)
        first -= before
        for call, rows, collective in self._exchanges[before:until]:
            self._program.run(first, call)
            collective(int(rows[0]))
            first = call
        self._program.run(first, last - until)

    def prepare(self, hooks: Sequence[int], *, decodes: bool = False) -> None:
        """The kernels are compiled already."""

    def exchange(self, rows: Tensor, collective: Callable[[int], None]) -> None:
        self._exchange_positions.append(len(self))
        self._exchanges.append((len(self._program), rows, collective))

    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix, update: Update = "set") -> None:
        self._add(
            self._program.embed,
            rows=rows,
            out=out,
            tokens=tokens,
            table=table,
            first_token=table.spec.parts[0].start,
            update=self._native.Update[update],
        )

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
        activation: Activation | ClampedSwiglu | None = None,
        cap: float | None = None,
        update: Update = "set",
        spends: bool = False,
    ) -> None:
        require_rms(norm)
        swiglu = activation if isinstance(activation, ClampedSwiglu) else None
        self._add(
            self._program.linear,
            rows=rows,
            out=out,
            x=x,
            select=select,
            order=routes.order if routes else None,
            starts=routes.starts if routes else None,
            norm=norm.scale if norm else None,
            eps=norm.eps if norm else 0.0,
            weight=weight,
            bias=weight.bias,
            activation=self._native.Activation["clamped_swiglu" if swiglu else activation or "none"],
            alpha=swiglu.alpha if swiglu else 0.0,
            limit=swiglu.limit if swiglu else 0.0,
            cap=cap or 0.0,
            update=self._native.Update[update],
        )

    def norm_add(
        self, rows: Tensor, out: Tensor, x: Tensor, *, norm: NormWeight | None = None, scale: float = 1, keep: float = 0
    ) -> None:
        self._add(
            self._program.norm_add,
            rows=rows,
            out=out,
            x=x,
            norm=norm.scale if norm else None,
            eps=norm.eps if norm else 0.0,
            bias=norm.bias if norm else None,
            scale=scale,
            keep=keep,
        )

    def act_and_mul(self, rows: Tensor, out: Tensor, x: Tensor, activation: Activation) -> None:
        self._add(self._program.act_and_mul, rows=rows, out=out, x=x, activation=self._native.Activation[activation])

    def moe_route(
        self,
        rows: Tensor,
        routes: Routes,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        scales: Tensor | None = None,
    ) -> None:
        self._add(
            self._program.moe_route,
            rows=rows,
            weights=routes.weights,
            order=routes.order,
            starts=routes.starts,
            logits=logits,
            bias=bias,
            scales=scales,
            sigmoid=routing.score == "sigmoid",
            normalize=routing.normalize,
            scale=routing.scale,
            groups=routing.groups,
            top_groups=routing.top_groups,
            group_best=routing.group_best,
        )

    def moe_combine(self, rows: Tensor, out: Tensor, expert_out: Tensor, routes: Routes, update: Update) -> None:
        self._add(
            self._program.moe_combine,
            rows=rows,
            out=out,
            expert_out=expert_out,
            weights=routes.weights,
            update=self._native.Update[update],
        )

    def rope_cos_sin(self, rows: Tensor, out: Tensor, positions: Tensor, lengths: Tensor, rope: Rope) -> None:
        self._add(
            self._program.rope_cos_sin,
            rows=rows,
            out=out,
            positions=positions,
            lengths=lengths,
            frequencies=rope.frequencies,
            long_frequencies=rope.long_frequencies,
            axes=rope.axes,
            short_tokens=rope.short_tokens,
            amplitude=rope.amplitude,
        )

    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cos_sin: Tensor | None,
        rope: Rope,
        cache: PagedCache,
    ) -> None:
        self._add(
            self._program.rope_and_cache,
            queries=queries,
            keys=keys,
            values=values,
            cos_sin=cos_sin if rope.frequencies else None,
            interleaved=rope.interleaved,
            cache=cache,
        )

    def linear_attention(self, out: Tensor, qkv: Tensor, state: PagedState, decays: Sequence[float]) -> None:
        self._add(
            self._program.linear_attention,
            out=out.reshape(len(out), len(decays), -1),
            qkv=qkv.reshape(len(qkv), len(decays), -1),
            decays=decays,
            state=state,
        )

    def causal_conv(
        self, x: Tensor, weights: Tensor, state: PagedState, activation: Activation | None, bias: Tensor | None = None
    ) -> None:
        native_activation = self._native.Activation[activation or "none"]
        self._add(self._program.causal_conv, x=x, weights=weights, bias=bias, activation=native_activation, state=state)

    def gated_delta_rule(self, out: Tensor, inputs: DeltaInputs, state: PagedState) -> None:
        self._add(self._program.gated_delta_rule, out=out, **inputs._asdict(), eps=L2_EPS, state=state)

    def selective_scan(self, out: Tensor, inputs: ScanInputs, state: PagedState) -> None:
        self._add(self._program.selective_scan, out=out, **inputs._asdict(), state=state)

    def apply_gate(
        self, rows: Tensor, out: Tensor, gates: Tensor, activation: Activation | None, *, norm: NormWeight | None = None
    ) -> None:
        self._add(
            self._program.apply_gate,
            rows=rows,
            out=out,
            gates=gates,
            activation=self._native.Activation[activation or "none"],
            norm=norm.scale if norm else None,
            eps=norm.eps if norm else 0.0,
        )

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
        sinks: Tensor | None = None,
        distance_bias: Tensor | None = None,
        merge: bool = False,
        causal: bool = True,
        last_visible: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> None:
        self._add(
            self._program.attend,
            out=out,
            lse=lse,
            queries=queries,
            cache=cache,
            scale=scale,
            cap=cap or 0.0,
            window=window or 0,
            sinks=sinks,
            distance_bias=distance_bias,
            merge=merge,
            causal=causal,
            last_visible=last_visible,
        )

    def _add(self, record: Callable[..., None], **arguments: object) -> None:
        record(**{name: self._converted(value) for name, value in arguments.items()})
        self._in_use.append(tuple(arguments.values()))

    def _converted(self, value: object) -> object:
        if isinstance(value, PackedMatrix):
            return _native_matrix(self._native, value)
        if isinstance(value, PagedCache):
            return _native_cache(self._native, value)
        if isinstance(value, PagedState):
            return self._native.State(**vars(value))
        return value


def _native_cache(native: ModuleType, cache: PagedCache) -> object:
    return native.Cache(
        pages=cache.pages,
        format=native.Format[cache.dtype],
        heads=cache.shape.heads,
        head_dim=cache.shape.size,
        latent=cache.shape.latent,
        span_count=cache.span_count,
        spans=cache.spans,
        ranges=cache.ranges,
        slots=cache.slots,
    )


def _native_matrix(native: ModuleType, matrix: PackedMatrix) -> object:
    spec, quantized = matrix.spec, matrix.spec.quantized
    codes: str = quantized.number if quantized else "none"
    ggml_type = "none"
    if isinstance(quantized, Ggml):
        codes, ggml_type = "ggml", quantized.number
    if codes in ("mxfp4", "nvfp4"):
        codes = "fp4"  # the size of its groups tells them apart
    if quantized and quantized.int8_activations:
        codes += "_a8"
    packed = native.Packed(
        data=matrix.data,
        format=native.Format[matrix.dtype],
        outputs=spec.outputs,
        inputs=spec.inputs,
        gated=spec.gated,
        experts=len(matrix.data),
        codes=native.Codes[codes],
        ggml_type=native.GgmlType[ggml_type],
        group=group_columns(spec),
        zero_points=quantized.zero_points if quantized else False,
        order=matrix.order,
    )
    return packed if matrix.slots is None else packed.in_slots(matrix.slots, matrix.slot_bytes)
