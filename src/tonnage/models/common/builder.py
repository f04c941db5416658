"""The spec builder: attention, MLP and MoE blocks, sized by a config. A family says only how it differs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tonnage.core.files.model_files import WeightStem
from tonnage.core.options import FloatType
from tonnage.models.common.config import Config
from tonnage.models.common.rope_config import read_context, read_rope, with_rope_defaults
from tonnage.spec.layer import Body, Branch, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import Activation, DenseMlp, Moe, Routing
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Matrix, ModuleSlice, Norm, split_module

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_UNIMPLEMENTED = (
    "use_bidirectional_attention",
    "attention_chunk_size",
    "dual_chunk_attention_config",
    "per_layer_config",
    "llama_4_scaling",
    "use_mrope",
)


@dataclass(frozen=True)
class CheckpointLayout:
    """How a checkpoint names and arranges its modules; the defaults are Llama's.

    Where `qkv` or `gate_up` has one name, that module holds the projections one after another.
    """

    stem: WeightStem = "model"
    prefix: str = ""  # of every name, in a model that wraps its text model
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    mixer_norm: str = "input_layernorm"
    mixer: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    interleaved_gate_up: bool = False  # of experts, if the checkpoint holds them fused
    interleaved_rope: bool = False
    norm_offset: float = 0.0


@dataclass(frozen=True)
class SpecBuilder:
    """Builds a `ModelSpec` from a config, block by block; the defaults are Llama's. Methods take a layer's index."""

    config: Config
    architecture: str
    dtype: FloatType
    layout: CheckpointLayout

    def with_defaults(self, /, **defaults: Any) -> Self:
        """With the defaults of the family's config class, which real configs often leave out."""
        return replace(self, config=self.config.with_defaults(**defaults))

    def with_rope_defaults(self, **defaults: float) -> Self:
        return replace(self, config=with_rope_defaults(self.config, **defaults))

    def overriding(self, /, **values: Any) -> Self:
        return replace(self, config=self.config.overriding(**values))

    def with_names(self, **changes: Any) -> Self:
        return replace(self, layout=replace(self.layout, **changes))

    @cached_property
    def hidden(self) -> int:
        return self.config.get_int("hidden_size")

    @cached_property
    def indices(self) -> range:
        return range(self.config.get_int("num_hidden_layers", maximum=4096))

    @cached_property
    def heads(self) -> int:
        return self.config.get_int("num_attention_heads", maximum=4096)

    @cached_property
    def head_dim(self) -> int:
        return self.config.get_int("head_dim", self.hidden // self.heads, maximum=4096)

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.config, self.head_dim, self.layout.interleaved_rope)

    @cached_property
    def activation(self) -> Activation:
        chosen: Activation = self.config.get_choice("hidden_act", _ACTIVATIONS, "silu")
        return chosen

    @cached_property
    def _layer_types(self) -> Config:
        return self.config.get_list("layer_types", len(self.indices))

    def layer_is(self, index: int, kind: str, usually: bool) -> bool:
        """Whether it has this `kind` of attention rather than full attention. `layer_types`, if present, decides."""
        if not self.config.has("layer_types"):
            return usually
        return bool(self._layer_types.get_choice(f"layer_types[{index}]", {"full_attention": False, kind: True}))

    def at(self, index: int, *path: str) -> str:
        return ".".join((self.layout.prefix + self.layout.layers, str(index), *path))

    def norm(self, module: str, size: int | None = None) -> Norm:
        return Norm(module, size or self.hidden, self.config.get_float("rms_norm_eps", 1e-6), self.layout.norm_offset)

    def attention(self, index: int, *, sliding: bool = False, out_bias: bool | None = None) -> Attention:
        config, at, heads, size = self.config, self.at(index, self.layout.mixer), self.heads, self.head_dim
        kv_heads = config.get_int("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"should divide the {heads} attention heads")
        window = None
        if self.layer_is(index, "sliding_attention", sliding) and config.has("sliding_window"):
            window = config.get_int("sliding_window")
        bias = config.get_bool("attention_bias", False)
        qkv = Matrix(_parts(at, self.layout.qkv, heads * size, kv_heads * size, kv_heads * size), self.hidden, bias)
        out = linear(f"{at}.{self.layout.out}", self.hidden, heads * size, bias if out_bias is None else out_bias)
        return Attention(qkv, out, heads, kv_heads, size, size**-0.5, self.rope, window)

    def with_head_norms(self, index: int, attention: Attention) -> Attention:
        query, key = (self.norm(self.at(index, self.layout.mixer, n), self.head_dim) for n in ("q_norm", "k_norm"))
        return replace(attention, query_norm=query, key_norm=key)

    def mlp(self, index: int, *path: str, inner: int | None = None, count: int = 1) -> DenseMlp:
        """`path` leads from the layer's MLP to one within it."""
        at, inner = self.at(index, self.layout.mlp, *path), inner or self.config.get_int("intermediate_size")
        bias = count == 1 and self.config.get_bool("mlp_bias", False)
        gate_up = Matrix(_parts(at, self.layout.gate_up, inner, inner), self.hidden, bias, gated=True, count=count)
        down = Matrix((ModuleSlice(f"{at}.{self.layout.down}", self.hidden),), inner, bias, count=count)
        return DenseMlp(gate_up, down, self.activation)

    def moe(self, index: int, count_key: str, inner_key: str, **routing: Any) -> Moe:
        count = self.config.get_int(count_key, minimum=2, maximum=65536)
        return Moe(
            router=Matrix((ModuleSlice(self.at(index, self.layout.mlp, "gate"), count),), self.hidden, kept_as="fp32"),
            routing=Routing(self.config.get_int("num_experts_per_tok", maximum=count), **routing),
            experts=self.mlp(index, "experts", "{}", inner=self.config.get_int(inner_key), count=count),
        )

    def layer(self, index: int, mixer: Body | None, mlp: Body | None) -> Layer:
        halves = ((self.layout.mixer_norm, mixer), (self.layout.mlp_norm, mlp))
        return Layer(tuple(Branch(self.norm(self.at(index, norm)), body) for norm, body in halves if body))

    def with_output_norms(self, index: int, layer: Layer, *names: str) -> Layer:
        pairs = zip(layer.branches, names, strict=True)
        return Layer(tuple(replace(branch, output_norm=self.norm(self.at(index, name))) for branch, name in pairs))

    def model(self, layers: Iterable[Layer], unused: Iterable[str] = ()) -> ModelSpec:
        config, layout = self.config, self.layout
        config.require_unset(*_UNIMPLEMENTED)
        config.require_on("is_causal")
        vocab, tied = config.get_int("vocab_size"), config.get_bool("tie_word_embeddings", False)
        embedding = linear(layout.prefix + layout.embedding, vocab, self.hidden)
        head = layout.prefix + layout.head
        return ModelSpec(
            self.architecture,
            self.dtype,
            max_context=read_context(config),
            embedding=embedding,
            layers=tuple(layers),
            final_norm=self.norm(layout.prefix + layout.final_norm),
            head=embedding if tied else linear(head, vocab, self.hidden),
            unused_prefixes=tuple(unused),
            head_module=head,
            interleaved_gate_up=layout.interleaved_gate_up,
            weight_stem=layout.stem,
        )


def linear(module: str, rows: int, columns: int, bias: bool = False) -> Matrix:
    return Matrix((ModuleSlice(module, rows),), columns, bias)


def _parts(at: str, names: tuple[str, ...], *rows: int) -> tuple[ModuleSlice, ...]:
    if len(names) == 1:
        return split_module(f"{at}.{names[0]}", *rows)
    return tuple(ModuleSlice(f"{at}.{name}", count) for name, count in zip(names, rows, strict=True))
