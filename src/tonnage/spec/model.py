"""`ModelSpec`: a model's architecture as frozen data, layer by layer. The planner sums it and the decoder runs it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

from tonnage.core.files.model_files import WeightStem
from tonnage.core.options import FloatType
from tonnage.spec.buffers import Arena, BodySpec, Buffer, GroupedGemm
from tonnage.spec.image_tower import ImageTower
from tonnage.spec.pooler import Pooler
from tonnage.spec.rope import Rope
from tonnage.spec.weights import Matrix, Norm, Vector, Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"]


@dataclass(frozen=True)
class Attention(BodySpec):
    """Attention with grouped keys and values; with a `window`, a token sees that many, itself included."""

    qkv: Matrix  # three parts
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
    causal: bool = True  # or else a token sees its whole prompt, which must then run in one step

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {
            "qkv": Buffer(Arena.QKV, (self.qkv.rows,)),
            "attn_out": Buffer(Arena.ATTN_OUT, (self.out.columns,)),
            "lse": Buffer(Arena.LSE, (self.heads,)),
        }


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
    def buffers(self) -> dict[str, Buffer]:
        """The norm takes the heads of all ranks."""
        return {"qkv": Buffer(Arena.QKV, (self.qkv.rows,)), "all_heads": Buffer(Arena.ATTN_OUT, (self.norm.size,))}

    @property
    def gated_width(self) -> int:
        return self.gate.outputs


@dataclass(frozen=True)
class DenseMlp(BodySpec):
    """A feed-forward block: gated (SwiGLU, GeGLU) or plain.

    down(activation(gate x) * up x), or down(activation(up x)). If grouped, it is a layer's experts.
    """

    gate_up: Matrix
    down: Matrix
    activation: Activation

    @property
    def gates_apart(self) -> bool:
        """Whether it has a gate that its first GEMM does not apply."""
        return len(self.gate_up.parts) == 2 and not self.gate_up.gated

    @property
    def buffers(self) -> dict[str, Buffer]:
        if self.gates_apart:
            return {"gate_up": Buffer(Arena.QKV, (self.gate_up.rows,))}
        return {"intermediate": Buffer(Arena.QKV, (self.down.columns,))}

    @property
    def gated_width(self) -> int:
        return self.down.inputs


@dataclass(frozen=True)
class Routing:
    """An MoE router's settings: how a token picks `top_k` experts by their scores, and weighs them."""

    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0
    # Experts lie in `groups`. Only the best `top_groups` count, ranked by the sum of their `group_best` best scores.
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1


@dataclass(frozen=True)
class Moe(BodySpec):
    """A mixture-of-experts block: the weighted sum of the chosen experts, plus the shared one."""

    router: Matrix  # kept as fp32
    routing: Routing
    experts: DenseMlp
    shared: DenseMlp | None = None
    choice_bias: Vector | None = None  # added to the scores for choosing, but not for weighing

    @property
    def buffers(self) -> dict[str, Buffer]:
        top_k, down = self.routing.top_k, self.experts.down
        buffers = {
            "router_logits": Buffer(Arena.ROUTER_LOGITS, (self.router.rows,)),
            "expert_weights": Buffer(Arena.EXPERT_WEIGHTS, (top_k,)),
            "expert_order": Buffer(Arena.EXPERT_ORDER, (top_k,), "int32"),
            "expert_starts": Buffer(Arena.EXPERT_STARTS, (self.router.rows + 1,), "int32", per_row=False),
            "intermediate": Buffer(Arena.QKV, (top_k, down.columns)),
            "expert_out": Buffer(Arena.EXPERT_OUT, (top_k, down.rows)),
        }
        if self.shared:
            buffers |= {f"shared_{name}": buffer for name, buffer in self.shared.buffers.items()}
        return buffers

    @property
    def grouped_gemms(self) -> tuple[GroupedGemm, ...]:
        top_k = self.routing.top_k
        return GroupedGemm(self.experts.gate_up, top_k, shares_input=True), GroupedGemm(self.experts.down, top_k)

    @property
    def gated_width(self) -> int:
        return max(self.routing.top_k * self.experts.gated_width, self.shared.gated_width if self.shared else 0)


@dataclass(frozen=True)
class Projection(BodySpec):
    """One GEMM, where architecture search has cut a mixer or an MLP down to that."""

    matrix: Matrix


PagedMixer = Attention | LatentAttention
Mixer = PagedMixer | LinearAttention
Body = Mixer | DenseMlp | Moe | Projection


@dataclass(frozen=True)
class Branch:
    """A residual block: residual_scale * x + output_scale * output_norm(body(norm(x)))"""

    norm: Norm
    body: Body
    output_norm: Norm | None = None
    normalized_residual: bool = False  # the residual is norm(x), not x
    residual_scale: float = 1.0
    output_scale: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether the body can add its output straight to x. A projection would still be reading x."""
        plain = Branch(self.norm, self.body, normalized_residual=self.normalized_residual)
        return self == plain and not isinstance(self.body, Projection)


@dataclass(frozen=True)
class Layer:
    """A decoder layer, as its branches in order: usually a mixer and then an MLP, but either may be absent."""

    branches: tuple[Branch, ...]

    @cached_property
    def mixer(self) -> Mixer | None:
        return next((branch.body for branch in self.branches if isinstance(branch.body, Mixer)), None)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(_weights_in(self))


@dataclass(frozen=True)
class AdapterSlots:
    """The LoRA slots: this many adapters at a time, each of up to this rank."""

    count: int
    rank: int


@dataclass(frozen=True)
class ModelSpec:
    """A whole model, or one rank's shard of it: its embedding, its layers and its `lm_head`. It holds no tensors."""

    architecture: str
    dtype: FloatType  # of the weights in memory that are not quantized
    max_context: int
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix  # equal to `embedding` when the two are tied, and in a pooling model, which has none
    # Tables whose rows are added to the token's: by position, from the first row of the part on; and by text of a pair.
    position_embedding: Matrix | None = None
    text_embedding: Matrix | None = None
    pooler: Pooler | None = None  # makes it a pooling model
    tower: ImageTower | None = None  # if it is served images
    adapter_slots: AdapterSlots | None = None
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    tower_parameters: int = 0  # of an image encoder and its projector, which text does not use
    unused_prefixes: tuple[str, ...] = ()  # of the checkpoint's tensors that are left unread: towers, MTP layers
    prefix_aliases: tuple[tuple[str, str], ...] = ()  # (stored, ours); the first that fits renames a tensor
    head_module: str = "lm_head"  # where a checkpoint stores its head, which it may do even if the head is tied
    weight_stem: WeightStem = "model"  # the files that use these names

    @property
    def vocab_size(self) -> int:
        return self.embedding.parts[0].module_rows

    @property
    def hidden_size(self) -> int:
        return self.embedding.columns

    @property
    def tied(self) -> bool:
        return self.head == self.embedding

    @property
    def added_embeddings(self) -> tuple[Matrix, ...]:
        return tuple(table for table in (self.position_embedding, self.text_embedding) if table)

    @cached_property
    def causal(self) -> bool:
        return all(layer.mixer.causal for layer in self.layers if isinstance(layer.mixer, Attention))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every weight, once."""
        inner = (weight for layer in self.layers for weight in layer.weights)
        head = () if self.tied else (self.head,)
        return (self.embedding, *self.added_embeddings, *inner, *self.final_norm.vectors, *head)

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Matrix))

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        """Every layer's mixers and MLPs, in order."""
        return tuple(branch.body for layer in self.layers for branch in layer.branches)

    def buffers(self, *, tensor_parallel: bool) -> dict[str, Buffer]:
        """The decoder's own activations, besides those of its bodies and adapters."""
        buffers = {"hidden_states": Buffer(Arena.HIDDEN_STATES, (self.hidden_size,))}
        if tensor_parallel or not all(branch.is_plain for layer in self.layers for branch in layer.branches):
            buffers["branch_out"] = Buffer(Arena.BRANCH_OUT, (self.hidden_size,))
        if self.ropes:
            buffers["cos_sin"] = Buffer(Arena.COS_SIN, (sum(2 * len(rope.frequencies) for rope in self.ropes),))
        return buffers

    @property
    def parameters_apart(self) -> int:
        """Those that the decoder does not run."""
        return self.tower_parameters + (self.pooler.parameters if self.pooler else 0)

    @cached_property
    def parameters(self) -> int:
        return self.parameters_apart + sum(weight.parameters for weight in self.weights)

    def tensor_name(self, stored: str) -> str:
        """What this description calls a tensor of the checkpoint."""
        fitting = (
            ours + stored.removeprefix(theirs) for theirs, ours in self.prefix_aliases if stored.startswith(theirs)
        )
        return next(fitting, stored)

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct ones that rotate anything."""
        ropes = (layer.mixer.rope for layer in self.layers if isinstance(layer.mixer, PagedMixer))
        return tuple(dict.fromkeys(rope for rope in ropes if rope.frequencies))


_Node = TypeVar("_Node")


def map_matrices(node: _Node, change: Callable[[Matrix], Matrix]) -> _Node:
    """A spec, or a part of one, with every matrix changed."""
    if isinstance(node, Matrix):
        return cast(_Node, change(node))
    if isinstance(node, tuple):
        return cast(_Node, tuple(map_matrices(item, change) for item in node))
    if children := dict(_children(node)):
        return cast(_Node, replace(cast(Any, node), **{k: map_matrices(v, change) for k, v in children.items()}))
    return node


def _weights_in(node: object) -> Iterator[Weight]:
    if isinstance(node, Matrix):
        yield from node.pieces
    elif isinstance(node, Norm):
        yield from node.vectors
    elif isinstance(node, Vector):
        yield node
    else:
        for child in node if isinstance(node, tuple) else (child for _, child in _children(node)):
            yield from _weights_in(child)


def _children(node: object) -> Iterator[tuple[str, object]]:
    """The fields that may hold weights."""
    if is_dataclass(node) and not isinstance(node, Rope | Pooler | ImageTower):
        for field in fields(node):
            value = getattr(node, field.name)
            if not isinstance(value, int | float | str | None):
                yield field.name, value
