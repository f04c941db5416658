"""ModernBERT: an encoder with RoPE, a gated MLP, a layer norm before each branch, and a window in most layers."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.config import Config
from tonnage.models.common.rope_config import read_rope
from tonnage.models.families import bert
from tonnage.spec.layer import Branch, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.pooler import Dense, Pooler
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import DenseMlp
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Matrix, Norm, split_module


def describe(b: SpecBuilder) -> ModelSpec:
    config, hidden, heads, size = b.config, b.hidden, b.heads, bert.head_dim(b)
    config.require_unset("is_causal", "causal_mask")
    inner, period = config.get_int("intermediate_size"), config.get_int("global_attn_every_n_layers", 3)
    activation = config.get_choice("hidden_activation", bert.ACTIVATIONS, "gelu")
    attention_bias, mlp_bias = config.get_bool("attention_bias", False), config.get_bool("mlp_bias", False)
    radius = config.get_int("sliding_window", config.get_int("local_attention", 128) // 2, minimum=0)
    global_rope, local_rope = _ropes(config, size)

    def layer(index: int) -> Layer:
        at = f"layers.{index}."
        qkv = Matrix(split_module(at + "attn.Wqkv", hidden, hidden, hidden), hidden, attention_bias)
        out = linear(at + "attn.Wo", hidden, hidden, attention_bias)
        attention = Attention(qkv, out, heads, heads, size, size**-0.5, global_rope, causal=False)
        if b.layer_is(index, "sliding_attention", index % period > 0):
            attention = replace(attention, rope=local_rope, window=radius + 1)
        gate_up = Matrix(split_module(at + "mlp.Wi", inner, inner), hidden, mlp_bias, gated=True)
        mlp = DenseMlp(gate_up, linear(at + "mlp.Wo", hidden, inner, mlp_bias), activation)
        # The first layer has no norm of its own, and follows the embedding's.
        norm = _norm(config, at + "attn_norm" if index else "embeddings.norm")
        mixing = Branch(norm, attention, normalized_residual=index == 0)
        return Layer((mixing, Branch(_norm(config, at + "mlp_norm"), mlp)))

    embedding = linear("embeddings.tok_embeddings", config.get_int("vocab_size"), hidden)
    return ModelSpec(
        b.architecture,
        b.dtype,
        max_context=config.get_int("max_position_embeddings", 8192),
        embedding=embedding,
        layers=tuple(map(layer, b.indices)),
        final_norm=_norm(config, "final_norm"),
        head=embedding,
        unused_prefixes=("head.", "classifier."),
        prefix_aliases=(("model.", ""),),
        head_module="decoder",
    )


def classifier(config: Config, hidden: int, labels: int) -> Pooler:
    activation = config.get_choice("classifier_activation", {"gelu": "gelu", "silu": "silu"}, "gelu")
    bias = config.get_bool("classifier_bias", False)
    dense = Dense("head.dense", hidden, hidden, bias, activation, norm=_norm(config, "head.norm"))
    pooling = config.get_choice("classifier_pooling", {"cls": "first", "mean": "mean"}, "cls")
    return Pooler(pooling, (dense, Dense("classifier", hidden, labels, True, "identity")))


def _norm(config: Config, module: str) -> Norm:
    eps, has_bias = config.get_float("norm_eps", 1e-5), config.get_bool("norm_bias", False)
    return Norm(module, config.get_int("hidden_size"), eps, centered=True, stores_bias=has_bias)


def _ropes(config: Config, head_dim: int) -> tuple[Rope, Rope]:
    """Of the full layers, and of the sliding ones. `rope_scaling` applies to both."""
    by_kind = config.get_section("rope_parameters")
    by_kind.require_only(
        ("full_attention", "sliding_attention"), "ModernBERT takes it under full_attention and sliding_attention"
    )

    def rope(kind: str, theta: float) -> Rope:
        parameters = by_kind.get_section(kind).with_defaults(rope_theta=theta).values
        return read_rope(config.overriding(rope_parameters=parameters, rope_theta=None), head_dim)

    global_theta = config.get_float("global_rope_theta", 160000)
    local_theta = config.with_defaults(local_rope_theta=10000).get_float("local_rope_theta", global_theta)
    return rope("full_attention", global_theta), rope("sliding_attention", local_theta)
