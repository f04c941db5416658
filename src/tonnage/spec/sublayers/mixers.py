"""The specs of the mixers: the parts of a layer through which tokens see one another."""

from dataclasses import dataclass

from tonnage.core.sizes import round_up
from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer, GroupedGemm
from tonnage.spec.sublayers.caches import HeadShape, PagedKv, RecurrentState
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.mamba import Mamba2
from tonnage.spec.sublayers.mlps import Activation
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.layout import BLOCK
from tonnage.spec.weights.tensors import Matrix, Norm, Vector


@dataclass(frozen=True)
class Attention(BodySpec):
    """Attention with grouped keys and values; with a `window`, a token sees that many, itself included."""

    qkv: Matrix  # three parts; two if the keys' projection also gives the values; one with a `kv_source`
    out: Matrix
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None
    score_cap: float | None = None  # scores become cap * tanh(score / cap)
    query_norm: Norm | None = None  # of each head, before RoPE
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # those two are over all the heads of all ranks instead
    value_norm: Norm | None = None
    kv_source: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    sinks: Vector | None = None  # for each head of all ranks, a score that takes part in the softmax, with no value
    distance_bias: Vector | None = None  # [head of all ranks, distance], added to the scores; see `Program.attend`
    causal: bool = True  # or else a token sees as far ahead as behind, and its prompt must run in one step
    output_gate: bool = False  # in `qkv`, each head's query is followed by a gate, whose sigmoid scales its output
    gate: Matrix | None = None  # or else such gates have a projection of their own

    @property
    def kv_cache(self) -> PagedKv:
        return PagedKv(HeadShape(self.kv_heads, self.head_dim), self.window, self.kv_source)

    @property
    def values_are_keys(self) -> bool:
        """Before the norms and RoPE."""
        return len(self.qkv.parts) == 2

    @property
    def gathered_width(self) -> int:
        """The queries and keys of all ranks, if this is one rank's shard and its norms need them; or else 0."""
        if not (self.norms_span_heads and self.query_norm and self.key_norm):
            return 0
        return self.query_norm.size + self.key_norm.size if self.query_norm.size > self.out.columns else 0

    @property
    def buffers(self) -> dict[str, Buffer]:
        buffers = {
            "qkv": Buffer(Arena.QKV, (self.qkv.rows + (self.qkv.parts[1].rows if self.values_are_keys else 0),)),
            "attn_out": Buffer(Arena.ATTN_OUT, (self.out.columns,)),
            "lse": Buffer(Arena.LSE, (self.heads,)),
        }
        if self.output_gate:
            buffers["q"] = Buffer(Arena.EXPERT_OUT, (self.out.columns,))
        if self.gate:
            buffers["gates"] = Buffer(Arena.EXPERT_OUT, (self.gate.rows,))
        if self.gathered_width:
            buffers["all_heads"] = Buffer(Arena.EXPERT_OUT, (self.gathered_width,))
        return buffers


@dataclass(frozen=True)
class LatentAttention(BodySpec):
    """Multi-head latent attention. A token caches one vector: its latent, then a rotated key that all heads share.

    The matrices that would expand a latent into each head's key and value are applied to the queries and the outputs.
    """

    query_down: Matrix | None  # with `query_norm`, a bottleneck before `query`
    query_norm: Norm | None
    query: Matrix  # for each head, its nope_dim values, then the rope_dim that RoPE rotates
    latent: Matrix  # the latent, then the shared key
    latent_norm: Norm
    expand_keys: Matrix  # grouped by head, transposed and kept as floats
    expand_values: Matrix  # grouped by head, kept as floats
    out: Matrix
    scale: float
    rope: Rope

    @property
    def heads(self) -> int:
        return self.expand_keys.count

    @property
    def kv_cache(self) -> PagedKv:
        return PagedKv(HeadShape(1, self.latent.rows, self.latent_norm.size))

    @property
    def buffers(self) -> dict[str, Buffer]:
        buffers = {
            "compressed_kv": Buffer(Arena.ROUTER_LOGITS, (self.latent.rows,)),
            "absorbed_q": Buffer(Arena.QKV, (self.heads * self.latent.rows,)),
            "latent_out": Buffer(Arena.EXPERT_OUT, (self.heads * self.latent_norm.size,)),
            "lse": Buffer(Arena.LSE, (self.heads,)),
            "q": Buffer(Arena.ATTN_OUT, (self.query.rows,)),
            "attn_out": Buffer(Arena.ATTN_OUT, (self.out.columns,)),
        }
        if self.query_down:
            buffers["compressed_q"] = Buffer(Arena.ROUTER_LOGITS, (self.query_down.rows,))
        return buffers

    @property
    def grouped_gemms(self) -> tuple[GroupedGemm, ...]:
        return GroupedGemm(self.expand_keys, self.heads), GroupedGemm(self.expand_values, self.heads)


@dataclass(frozen=True)
class LinearAttention(BodySpec):
    """Lightning attention. Each head keeps a fixed state: S = decay * S + k^T v, and its output is q S."""

    qkv: Matrix  # q, k and v of the first head, then of the next; all go through `activation`
    activation: Activation
    decays: tuple[float, ...]  # by head
    head_dim: int
    norm: Norm  # over the outputs of all heads
    gate: Matrix  # its sigmoid multiplies the normalized outputs
    out: Matrix

    @property
    def heads(self) -> int:
        return len(self.decays)

    @property
    def states(self) -> dict[str, RecurrentState]:
        return {"state": RecurrentState(self.heads, 4 * self.head_dim * round_up(self.head_dim, BLOCK))}

    @property
    def buffers(self) -> dict[str, Buffer]:
        """The norm takes the heads of all ranks."""
        return {"qkv": Buffer(Arena.QKV, (self.qkv.rows,)), "all_heads": Buffer(Arena.ATTN_OUT, (self.norm.size,))}

    @property
    def gated_width(self) -> int:
        return self.gate.outputs


@dataclass(frozen=True)
class ShortConv(BodySpec):
    """A depthwise convolution over a few tokens, with a gate b before it and a gate c after it."""

    in_proj: Matrix  # three parts: b, c and the input x
    conv: Vector  # [tap, channel]
    conv_bias: Vector | None
    out: Matrix

    @property
    def taps(self) -> int:
        return self.conv.size // self.out.columns

    @property
    def states(self) -> dict[str, RecurrentState]:
        return {"conv": RecurrentState(1, 4 * (self.taps - 1) * self.out.columns)}

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {"bcx": Buffer(Arena.QKV, (self.in_proj.rows,))}


PagedMixer = Attention | LatentAttention
Mixer = PagedMixer | LinearAttention | GatedDeltaNet | Mamba2 | ShortConv
