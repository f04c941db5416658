"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import ClampedSwiglu, DenseMlp, Moe
from tonnage.spec.weights.tensors import Vector

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def describe(b: SpecBuilder) -> ModelSpec:
    if not (b.config.has("rope_parameters") or b.config.has("rope_scaling")):
        b = b.overriding(rope_parameters=_YARN)
    b = b.with_defaults(**_DEFAULTS).with_rope_defaults(rope_theta=150000).with_names(interleaved_gate_up=True)
    b = b.overriding(hidden_act=None)  # gpt-oss never reads it
    return b.model(_layer(b, index) for index in b.indices)


def _layer(b: SpecBuilder, index: int) -> Layer:
    sinks = Vector(b.at(index, "self_attn.sinks"), b.heads)
    return b.layer(index, replace(b.attention(index, sliding=index % 2 == 0), sinks=sinks), _moe(b, index))


def _moe(b: SpecBuilder, index: int) -> Moe:
    moe = b.moe(index, b.config.first_key("num_experts", "num_local_experts"), "intermediate_size")
    router = linear(b.at(index, "mlp.router"), moe.router.rows, b.hidden, bias=True)
    swiglu = ClampedSwiglu(b.config.get_float("swiglu_alpha", 1.702), b.config.get_float("swiglu_limit", 7))
    experts = DenseMlp(replace(moe.experts.gate_up, bias=True), replace(moe.experts.down, bias=True), swiglu)
    return replace(moe, router=replace(router, kept_as="fp32"), experts=experts)
