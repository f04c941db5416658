"""Programs on a GPU. Each run of operations between two host hooks is fused and bound once, then replayed."""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tonnage.kernels.cuda.attention import paged_attention, pages
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.elementwise import by_vector, finish, norm_add
from tonnage.kernels.cuda.gate import apply_gate
from tonnage.kernels.cuda.gemm import packed
from tonnage.kernels.cuda.gemm.linear import Linear
from tonnage.kernels.cuda.launch import Operation, Scratch, Work
from tonnage.kernels.cuda.libraries import delta_prefill
from tonnage.kernels.cuda.libraries.prefill_attention import AttentionCall, ExpandedPrefill, flash_prefill
from tonnage.kernels.cuda.moe import moe_route
from tonnage.kernels.cuda.recurrent import delta_net, linear_attention
from tonnage.kernels.cuda.recurrent.selective_scan import selective_scan
from tonnage.kernels.interface import (
    DeltaInputs,
    Expansion,
    NormWeight,
    PackedMatrix,
    PagedCache,
    PagedState,
    Routes,
    ScanInputs,
    StepSize,
    Tensor,
    Update,
    require_rms,
)
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu, Routing
from tonnage.spec.sublayers.rope import Rope

logger = logging.getLogger("tonnage")


@dataclass
class Sizes:
    """The step size at which a back end's programs run, padded to a CUDA graph's where there is one."""

    graph_rows: Sequence[int]
    draft_graph_rows: Sequence[int] = ()
    now: StepSize = StepSize(0)  # noqa: RUF009 (it is a tuple)

    @functools.cached_property
    def captured(self) -> list[StepSize]:
        """The decode steps, and then those that take any spans, each from the smallest up."""
        decoding = [StepSize(rows, rows, 1) for rows in self.graph_rows]
        return decoding + [StepSize(rows, rows, rows) for rows in self.draft_graph_rows]

    def expect(self, size: StepSize) -> None:
        """A step grows to the next graph's size even if that was not captured, so that all ranks agree."""
        graphs = (graph for graph in self.captured if graph.rows >= size.rows and size.longest_span)  # not the head
        self.now = next((graph for graph in graphs if graph.is_any_split == (size.longest_span > 1)), size)


class CudaProgram:
    """A `Program` of Triton and cuBLAS launches. Its decode and draft steps are captured as CUDA graphs."""

    def __init__(self, device: Device, scratch: Scratch, sizes: Sizes) -> None:
        self._device, self._scratch, self._sizes = device, scratch, sizes
        self._operations: list[Operation] = []
        self._expanded: dict[int, ExpandedPrefill] = {}  # by the id of the matrix that will read its results
        self._runs: dict[tuple[int, int], list[Work]] = {}
        self._graphs: dict[tuple[int, int, StepSize], Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._operations)

    def run(self, first: int, last: int) -> None:
        size = self._sizes.now
        if replay := self._graphs.get((first, last, size)):
            replay()
        else:
            self._launch(first, last, size)

    def prepare(self, hooks: Sequence[int], *, decodes: bool = False) -> None:
        runs = [(first, last) for first, last in itertools.pairwise([0, *hooks, len(self)]) if self._bound(first, last)]
        steps = self._sizes.captured[::-1] if decodes else []
        # Libraries set themselves up on first use, which a capture forbids. Every rank runs this, whatever follows.
        for size, run in itertools.product(steps, runs):
            self._launch(*run, size)
        for size, run in itertools.product(steps, runs):
            if not (replay := self._device.capture(functools.partial(self._launch, *run, size))):
                logger.warning("CUDA graphs ran out of memory, so kernels are launched one by one; decoding is slower")
                self._graphs.clear()
                self._device.trim()
                return
            self._graphs[*run, size] = replay

    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix, update: Update = "set") -> None:
        self._add(packed.embed(self._device, rows, out, tokens, table, update))

    def exchange(self, rows: Tensor, collective: Callable[[int], None]) -> None:
        self._add(lambda size: collective(size.rows))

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
        linear = Linear(
            self._device, self._scratch, rows, out, x, weight, select, routes, norm, activation, cap, update
        )
        operation = linear.operation().spending() if spends else linear.operation()
        prefill = self._expanded.pop(id(weight), None)
        self._operations.append(prefill.after(operation, out, x) if prefill else operation)

    def norm_add(
        self, rows: Tensor, out: Tensor, x: Tensor, *, norm: NormWeight | None = None, scale: float = 1, keep: float = 0
    ) -> None:
        self._add(norm_add(self._device, rows, out, x, norm=norm, scale=scale, keep=keep))

    def act_and_mul(self, rows: Tensor, out: Tensor, x: Tensor, activation: Activation) -> None:
        if x.shape[1:] not in ((out.shape[1],), (2 * out.shape[1],)):
            raise ValueError(f"wrong shape: a gate from {list(x.shape)} to {list(out.shape)}")
        gating = functools.partial(finish, self._device, rows, out, by_vector(x)[None], activation=activation)
        self._operations.append(Operation(lambda _, following: [gating(following)], gives=out, gives_norms=True))

    def moe_route(
        self,
        rows: Tensor,
        routes: Routes,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        scales: Tensor | None = None,
    ) -> None:
        self._add(*moe_route(self._device, self._scratch, rows, routes, logits, bias, routing, scales))

    def moe_combine(self, rows: Tensor, out: Tensor, expert_out: Tensor, routes: Routes, update: Update) -> None:
        terms = expert_out.transpose(0, 1)[:, :, None]
        summing = functools.partial(finish, self._device, rows, out, terms, weights=routes.weights, update=update)
        self._operations.append(Operation(lambda _, following: [summing(following)], gives=out, gives_norms=True))

    def rope_cos_sin(self, rows: Tensor, out: Tensor, positions: Tensor, lengths: Tensor, rope: Rope) -> None:
        self._add(pages.rope_cos_sin(self._device, rows, out, positions, lengths, rope))

    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cos_sin: Tensor | None,
        rope: Rope,
        cache: PagedCache,
    ) -> None:
        self._add(pages.rope_and_cache(self._device, queries, keys, values, cos_sin, rope, cache))

    def linear_attention(self, out: Tensor, qkv: Tensor, state: PagedState, decays: Sequence[float]) -> None:
        self._add(linear_attention.linear_attention(self._device, out, qkv, state, decays))

    def causal_conv(
        self, x: Tensor, weights: Tensor, state: PagedState, activation: Activation | None, bias: Tensor | None = None
    ) -> None:
        self._add(delta_net.causal_conv(self._device, x, weights, state, activation, bias))

    def gated_delta_rule(self, out: Tensor, inputs: DeltaInputs, state: PagedState) -> None:
        ours = functools.partial(delta_net.gated_delta_rule, self._device, out, inputs)
        self._operations.append(delta_prefill.gated_delta_rule(self._device, self._scratch, out, inputs, state, ours))

    def selective_scan(self, out: Tensor, inputs: ScanInputs, state: PagedState) -> None:
        self._add(*selective_scan(self._device, out, inputs, state))

    def apply_gate(
        self, rows: Tensor, out: Tensor, gates: Tensor, activation: Activation | None, *, norm: NormWeight | None = None
    ) -> None:
        self._add(apply_gate(self._device, rows, out, gates, activation, norm))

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
        def ours(cache: PagedCache) -> Operation:
            return paged_attention.attend(
                self._device, self._scratch, out, lse, queries, cache, scale, window, cap, sinks, distance_bias,
                merge, causal, last_visible,
            )  # fmt: skip

        call = AttentionCall(out, lse, queries, cache, scale, window, sinks, expansion)
        is_plain = causal and not cap and not merge and last_visible is None and distance_bias is None
        prefill = flash_prefill(self._device, self._scratch, call) if is_plain else None
        self._operations.append(prefill.beside(ours) if prefill else ours(cache))
        if expansion and isinstance(prefill, ExpandedPrefill):
            self._expanded[id(expansion.values)] = prefill

    def _add(self, *works: Work) -> None:
        self._operations.append(Operation.of(*works))

    def _launch(self, first: int, last: int, size: StepSize) -> None:
        for work in self._bound(first, last):
            work(size)

    def _bound(self, first: int, last: int) -> list[Work]:
        """Nothing is fused across a host hook, where the host may change any buffer."""
        if (first, last) not in self._runs:
            operations = self._operations[first:last]
            passed = [None, *itertools.starmap(Operation.operand_for, itertools.pairwise(operations)), None]
            self._runs[first, last] = [
                work for i, each in enumerate(operations) for work in each.bind(passed[i] is not None, passed[i + 1])
            ]
        return self._runs[first, last]
