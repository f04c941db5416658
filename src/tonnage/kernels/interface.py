"""The kernel interface: a `Backend`, and the `Program` in which it records a forward pass.

Back ends allocate nothing that grows: they are handed buffers whose sizes the planner chose, and check them. How
weights and pages are laid out inside those buffers is each back end's own affair.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tonnage.core.options import FloatType, KvType
from tonnage.core.sequences import TokenLogprobs
from tonnage.kernels.spans import Span
from tonnage.kernels.weight_tiles import WeightTile
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu, Routing
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Matrix

# A back end's own array. The layers above only slice it, reshape it and assign one slice to another.
Tensor = Any
HostBytes = NDArray[np.uint8]
# How a result y reaches `out`: out = y, out += y, or out *= y.
Update = Literal["set", "add", "multiply"]


@dataclass(frozen=True)
class StagedBuffer:
    """A pinned buffer on the host and its twin on the device. On a CPU they are the same memory."""

    host: HostBytes
    device: Tensor

    def part(self, start: int, size_bytes: int) -> "StagedBuffer":
        return StagedBuffer(self.host[start : start + size_bytes], self.device[start : start + size_bytes])


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix in a back end's layout. A grouped one holds an expert for each MoE expert, head or LoRA slot."""

    spec: Matrix
    dtype: FloatType  # unless it is quantized
    data: Tensor  # [expert, bytes]
    bias: Tensor | None  # [expert, output], fp32
    order: Tensor | None  # [expert, input], int32: packed column i is the checkpoint's column order[i]
    room: Tensor | None = None  # [bytes]: `data`, and the spare bytes that the plan has after it
    repacked: Any = None  # a back end's handle on another layout in `room`; `data` then means nothing
    # Only the CPU's grouped GEMM takes experts from a cache. The tensors above then hold the cache's first slot, and
    # expert i lies slots[i] * slot_bytes after them. The int32 `slots` are read when the GEMM runs.
    slots: Tensor | None = None
    slot_bytes: int = 0


class NormWeight(NamedTuple):
    """The weights of an RMSNorm or a LayerNorm.

    norm(x) = x / sqrt(mean(x^2) + eps) * scale; with a bias, (x - mean) / sqrt(variance + eps) * scale + bias.
    """

    scale: Tensor  # fp32
    eps: float
    bias: Tensor | None = None  # fp32


def require_rms(norm: NormWeight | None) -> None:
    if norm and norm.bias is not None:
        raise ValueError("a GEMM takes only an RMS norm; a norm with a bias goes in a `norm_add` before it")


@dataclass(frozen=True)
class PagedCache:
    """One layer's paged KV cache, and its block table: the int32 arrays that say where each sequence's pages are."""

    pages: Tensor  # [slot, bytes]
    dtype: KvType
    shape: HeadShape
    span_count: Tensor  # [1]
    spans: Tensor  # [sequence, (first row, rows, position of the first row)]
    ranges: Tensor  # [sequence, (offset in `slots`, number of the first page, pages)]
    slots: Tensor  # a negative slot is a page that is elsewhere; attention leaves it out


@dataclass(frozen=True)
class PagedState:
    """One recurrent state of one layer, in the pages that hold all of a sequence's states.

    A page has room for n = its bytes // block_bytes blocks. With i = first_block + b, the state's block b for a span is
    at pages[slots[span, i // n], i % n * block_bytes :].
    """

    pages: Tensor  # [slot, bytes]
    first_block: int
    block_bytes: int  # at least as many as were declared
    span_count: Tensor
    spans: Tensor
    slots: Tensor  # [sequence, page]


L2_EPS = 1e-6  # added to the sum of squares that normalizes a query or a key of the delta rule


class DeltaInputs(NamedTuple):
    """The inputs of the gated delta rule. Each key head is shared by a `group` of adjacent value heads."""

    q: Tensor  # [row, key head, key_dim]
    k: Tensor
    v: Tensor  # [row, key head, group * value_dim]
    b: Tensor  # [row, key head, group]
    a: Tensor
    a_log: Tensor  # [value head]
    dt_bias: Tensor


class ScanInputs(NamedTuple):
    """The inputs of Mamba-2's selective scan. The adjacent heads of a group share their b and c."""

    x: Tensor  # [row, group, its heads * head_dim]
    z: Tensor
    b: Tensor  # [row, group, state_dim]
    c: Tensor
    dt: Tensor  # [row, group, head of the group]
    a_log: Tensor  # [head]
    dt_bias: Tensor
    d: Tensor
    min_dt: float = 0.0
    max_dt: float = math.inf


class Expansion(NamedTuple):
    """MLA before it is absorbed. The matrices are floats, with an expert for each head."""

    queries: Tensor  # [row, head, value]; only the values that RoPE leaves alone are read
    keys: PackedMatrix  # from those values to a latent
    values: PackedMatrix  # from a latent to a head's value


class Routes(NamedTuple):
    """The routing of a grouped GEMM: each row's experts. Choice j of row i has the number i * top_k + j.

    `moe_route` lists every choice. The host may list fewer: those in order[:starts[-1]]. The rest is not read.
    """

    weights: Tensor  # [row, choice], fp32; `linear` does not read them
    order: Tensor  # int32: the choices' numbers, sorted by expert
    starts: Tensor  # int32 [experts + 1]: where each expert's begin in `order`, from 0


class SampleRequest(NamedTuple):
    """How to sample one row of logits, in this order: mask, bias, penalties, temperature, min_p, top_k, top_p."""

    target: int = -1  # score this token instead of drawing one
    top_count: int = -1  # alternatives to report, from the unchanged logits; -1 reports no logprob at all
    uniform: float = 0.0  # in [0, 1): where the random number falls among the kept tokens, laid out by id
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    history: NDArray[np.int32] | None = None  # the prompt and the output
    prompt_tokens: int = 0  # those count for the repetition penalty only
    mask: NDArray[np.int32] | None = None  # of the allowed tokens; see core/token_mask.py
    bias_tokens: NDArray[np.int32] | None = None
    bias_values: NDArray[np.float32] | None = None


class StepSize(NamedTuple):
    """The size of a pass as the host knows it, for launch grids and the choice of a captured graph."""

    rows: int
    sequences: int = 0  # this and the rest are 0 for the head, which reads no page
    longest_span: int = 0  # the most rows of one sequence
    spans: tuple[Span, ...] = ()  # all of them, but only if one is long and every page is on the device

    @property
    def is_any_split(self) -> bool:
        """Whether it stands for every step of up to so many rows, however they are divided among sequences."""
        return self.rows == self.sequences == self.longest_span > 1


class Program(Protocol):
    """A list of kernel calls over fixed buffers, like a CUDA graph.

    Calls are recorded once and run many times. `rows` is an int32 tensor that holds the row count at that time.
    """

    def __len__(self) -> int:
        """The position after the last call."""

    def run(self, first: int, last: int) -> None:
        """Run the calls between two positions."""

    def prepare(self, hooks: Sequence[int], *, decodes: bool = False) -> None:
        """Compile the runs between these positions before a request needs them; if it `decodes`, capture them too.

        It may run them, exchanges included, so it comes while the batch metadata is still blank.
        """

    def embed(self, rows: Tensor, out: Tensor, tokens: Tensor, table: PackedMatrix, update: Update = "set") -> None:
        """Update out[i] with table[tokens[i] - table.spec.parts[0].start], or with zeros if it has no such row."""

    def exchange(self, rows: Tensor, collective: Callable[[int], None]) -> None:
        """Call `collective` with the row count, or with the size of the graph that stands in for it.

        It trades rows with other ranks, so every rank must run it equally often. On a GPU it only launches work on the
        current stream, and can be captured.
        """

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
        """Update `out` with y = activation(W norm(x[select]) + b), or with cap * tanh(y / cap).

        If the matrix is gated, only the first half of y is activated, and is then multiplied by the second.
        Only a gated matrix takes a `ClampedSwiglu`, which acts on both halves.
        If `out` is [row, choice, output], this is a grouped GEMM: the expert is the one that `routes` gives for that
        choice, or, without routes, the one of that index. x then has a vector for each choice, or one for each row.
        A choice that `routes` does not list is skipped, and its part of `out` stays as it is. The norm has no bias.
        If it `spends` x, that is undefined afterwards, so a back end need not store it in the call before.
        """

    def norm_add(
        self, rows: Tensor, out: Tensor, x: Tensor, *, norm: NormWeight | None = None, scale: float = 1, keep: float = 0
    ) -> None:
        """out = keep * out + scale * norm(x), along each row, or each head of [row, head, value]. x may be out.

        An RMS norm's scale may be [head, value], which gives each head its own.
        """

    def act_and_mul(self, rows: Tensor, out: Tensor, x: Tensor, activation: Activation) -> None:
        """out = activation(the first half of x's row) * its second half. `out` may be that first half.

        If x is only as wide as `out`, it is just activated.
        """

    def moe_route(
        self,
        rows: Tensor,
        routes: Routes,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        scales: Tensor | None = None,
    ) -> None:
        """Choose each row's experts. Of equal scores, the lower index wins. `scales` multiply the final weights."""

    def moe_combine(self, rows: Tensor, out: Tensor, expert_out: Tensor, routes: Routes, update: Update) -> None:
        """Update out[i] with the sum over j of routes.weights[i, j] * expert_out[i, j]."""

    def rope_cos_sin(self, rows: Tensor, out: Tensor, positions: Tensor, lengths: Tensor, rope: Rope) -> None:
        """out[i] = the cosines, then the sines, of each pair's angle at positions[i] of a sequence of lengths[i]

        If the RoPE has axes, `positions` is [axis, row].
        """

    def rope_and_cache(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cos_sin: Tensor | None,
        rope: Rope,
        cache: PagedCache,
    ) -> None:
        """Rotate the queries and keys in place, and write the keys and values to their pages.

        With a latent cache there are no values, and the rotated part of a head comes after the latent.
        A layer that reads another's cache has neither keys nor values, and writes nothing.
        If `rope` has no frequencies, nothing is rotated, and `cos_sin` is ignored: it may be None.
        """

    def linear_attention(self, out: Tensor, qkv: Tensor, state: PagedState, decays: Sequence[float]) -> None:
        """Linear attention, row after row: S = decay * S + k^T v; out = q S. At position 0, S starts from zero."""

    def causal_conv(
        self, x: Tensor, weights: Tensor, state: PagedState, activation: Activation | None, bias: Tensor | None = None
    ) -> None:
        """A depthwise convolution in place: x[p] = activation(bias + the sum over t of weights[-1 - t] * x[p - t]).

        x is [row, group, channel], with zeros before position 0, and `weights` is [tap, group * channel].
        The state has a block for each group, of (taps - 1) * channels values.
        """

    def gated_delta_rule(self, out: Tensor, inputs: DeltaInputs, state: PagedState) -> None:
        """For each value head, row after row: S *= decay; S += beta k^T (v - k S); out = q S / sqrt(key_dim).

        q and k are first scaled to length 1, beta = sigmoid(b), and decay = exp(-exp(a_log) * softplus(a + dt_bias)).
        `out` has the shape of v. The state has a block for each value head, of key_dim * value_dim values, with
        value_dim rounded up to a multiple of 32. At position 0, S starts from zero.
        """

    def selective_scan(self, out: Tensor, inputs: ScanInputs, state: PagedState) -> None:
        """For each head, row after row: S = exp(-exp(a_log) * step) * S + step * b^T x; out = (c S + d x) * silu(z).

        step = softplus(dt + dt_bias), clamped to [min_dt, max_dt]. `out` has the shape of x. The state has a block for
        each head, of state_dim * head_dim values, with head_dim rounded up to a multiple of 32. At position 0, S starts
        from zero.
        """

    def apply_gate(
        self, rows: Tensor, out: Tensor, gates: Tensor, activation: Activation | None, *, norm: NormWeight | None = None
    ) -> None:
        """out = norm(out) * activation(gates), for [row, value] or [row, head, value]. One gate may serve all values.

        The norm is an RMS norm, of each run of as many values as it has weights.
        """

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
        """Attention over the listed pages, and the log-sum-exp of each head's scores.

        A row sees the keys up to its own position; if not `causal`, up to its span's last. With a `window`, it sees
        only those that are fewer than that many positions away, on either side.
        With the int32 `last_visible`, row i sees up to position last_visible[i], and its window reaches back as before.
        Those positions lie from the row's own to its span's last, and never fall within a span.
        A row that sees no key gets zeros and minus infinity. With `merge`, `out` and `lse` hold the attention over
        other pages, and end up holding the attention over both.
        `sinks` holds a score for each head, whose value is zero: a log-sum-exp to start from. A `merge` takes none.
        `distance_bias` is [head, 2 * n + 1]. After the cap, the score of a key d positions after the row's own gains
        distance_bias[head, n + d], with d clamped to +-n.
        With an `expansion`, a back end may expand the latents of a long span instead. Only a `merge`, or this program's
        `linear` with `expansion.values`, may then read `out`.
        """


class CopyStream(Protocol):
    """A stream of copies between the device and pinned memory. They run in order, beside kernels and other streams.

    Any one thread may start copies and wait for them. Only the kernels' thread puts them in order with those.
    """

    def upload(self, target: Tensor, source: HostBytes) -> None: ...

    def download(self, target: HostBytes, source: Tensor) -> None: ...

    def wait_for_compute(self) -> None:
        """Later copies wait for the kernels that have been started."""

    def make_compute_wait(self) -> None:
        """Later kernels wait for the copies that have been started."""

    def wait(self) -> None:
        """Return when those copies are done."""


class Backend(Protocol):
    """One kind of device: its memory, its layout of weights, its programs and its sampler."""

    name: str

    def allocate(self, size_bytes: int) -> Tensor:
        """Zeroed bytes on the device."""

    def populating(self, buffer: Tensor) -> AbstractContextManager[None]:
        """Around code that fills a new buffer from start to end. On a CPU, its pages become resident ahead of that."""

    def allocate_pinned(self, size_bytes: int) -> HostBytes:
        """Host memory that a copy stream can copy, aligned for direct I/O."""

    def allocate_staged(self, size_bytes: int) -> StagedBuffer:
        """Its host side is pinned."""

    def send(self, staged: StagedBuffer, start: int, stop: int) -> None:
        """Make these bytes of the device side equal the host side. The host side is free again on return.

        A small copy does not wait for the device, which may still be running the previous step.
        """

    def copy_stream(self) -> CopyStream: ...

    def copy_pages(self, pool: Tensor, slots: Tensor, staged: Tensor, *, inward: bool) -> None:
        """staged[i] = pool[slots[i]], or `inward`, the reverse."""

    def view(self, buffer: Tensor, dtype: Literal["float32", "int32"]) -> Tensor: ...

    def write(self, tensor: Tensor, values: NDArray[np.float32] | NDArray[np.int32]) -> None: ...

    def read(self, tensor: Tensor) -> Callable[[], NDArray[np.float32]]:
        """Start copying a few fp32 rows to a new host array. Later kernels may overwrite the tensor.

        As with `sample`, only the function that it returns waits for the device, and it is called at most once.
        """

    def pack(self, matrix: PackedMatrix, first_row: int, rows: HostBytes, dtype: FloatType) -> None:
        """Put whole rows of floats in their place, quantized if the matrix is.

        This and the next two fill a single matrix, whose buffer started out zeroed. That may be one expert of a
        grouped matrix. Rows of floats replace whatever those rows held, so an expert can be overwritten between
        steps; the steps that have started see the old rows.
        """

    def pack_tile(self, matrix: PackedMatrix, tile: WeightTile) -> None:
        """Put a piece of a quantized matrix in its place."""

    def sort_columns(self, matrix: PackedMatrix) -> None:
        """Once all codes are packed in the checkpoint's order, move them to `matrix.order`."""

    def repack(self, matrix: PackedMatrix) -> PackedMatrix:
        """A filled matrix that only `linear` will read, perhaps in a faster layout. It stays in place, and unchanged.

        It comes before the activations are allocated, and may borrow their room. A grouped result needs routes.
        """

    def record(self) -> Program: ...

    def expect(self, size: StepSize) -> None:
        """Comes before each step's body and each pass of the head, and holds for all that runs until the next."""

    def sample(
        self, logits: Tensor, requests: Sequence[SampleRequest], sampled: Tensor
    ) -> Callable[[], list[TokenLogprobs]]:
        """Start each request on the row of the same index, and put its token in that place of the int32 `sampled`.

        Only the function that it returns waits for the device, and only for these results. It is called at most once,
        perhaps after later steps and samples have started, which may overwrite `logits` and `sampled`.
        A row that holds a NaN or +infinity gives some token of the vocabulary, with the rank BROKEN_RANK.
        """

    def feed(self, tokens: Tensor, sampled: Tensor) -> None:
        """On the device, replace each negative token t with sampled[-1 - t]."""

    def close(self) -> None:
        """Give back what dropping its buffers does not."""
