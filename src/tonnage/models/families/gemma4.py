"""Gemma 4: sliding layers, and full ones with larger heads. Some sizes have experts beside each dense MLP; the smallest
have per-layer embeddings, and last layers that read the KV caches of earlier ones."""

from dataclasses import replace

from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.gemma4_config import LayerSettings, layer_settings, text_builder
from tonnage.models.common.gemma4_encoders import ENCODER_ALIASES, ENCODER_PREFIXES, encoder_parameters
from tonnage.spec.layer import Branch, Layer, SideBySide
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.layer_inputs import InputGate, LayerInputs
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import Moe, Routing
from tonnage.spec.weights.tensors import Vector

# Published checkpoints hold these even in the layers that read another's cache.
_KV_MODULES = ("k_proj", "v_proj", "k_norm", "v_norm")
# A text model that was cut out of a wrapped one may keep its prefix, and one without a head has none.
_TEXT_ALIASES = (
    ("model.language_model.", "model."),
    ("embed_tokens_per_layer.", "model.embed_tokens_per_layer."),
    ("per_layer_", "model.per_layer_"),
)


def describe(b: SpecBuilder) -> ModelSpec:
    return _model(b, "gemma4_text")


def describe_unified(b: SpecBuilder) -> ModelSpec:
    return _model(b, "gemma4_unified_text")


def _model(b: SpecBuilder, text_type: str) -> ModelSpec:
    """The text model, alone or beside the encoders of images and audio."""
    if not b.config.has("text_config"):
        text = _text_model(text_builder(b, text_type))
        return replace(text, prefix_aliases=_TEXT_ALIASES)
    text = _text_model(text_builder(towers.text_model(b, text_type), text_type))
    spec = towers.with_tower(text, encoder_parameters(b.config, text_type, text.hidden_size))
    unused, aliases = (*spec.unused_prefixes, *ENCODER_PREFIXES), (*ENCODER_ALIASES, *spec.prefix_aliases)
    return replace(spec, unused_prefixes=unused, prefix_aliases=aliases)


def _text_model(b: SpecBuilder) -> ModelSpec:
    config, settings = b.config, layer_settings(b)
    inputs = _layer_inputs(b)
    readers = (index for index in b.indices if settings[index].kv_source is not None)
    unused = (b.at(index, "self_attn", module, "") for index in readers for module in _KV_MODULES)
    layers = (_layer(b, index, settings[index], inputs) for index in b.indices)
    read_already = dict.fromkeys(("per_layer_config", "use_bidirectional_attention", "rope_parameters"))
    spec = b.overriding(**read_already).model(layers, unused)
    cap = config.get_float("final_logit_softcapping") if config.has("final_logit_softcapping") else None
    return replace(spec, layer_inputs=inputs, embedding_scale=b.hidden**0.5, logit_cap=cap)


def _layer(b: SpecBuilder, index: int, settings: LayerSettings, inputs: LayerInputs | None) -> Layer:
    doubled = settings.kv_source is not None and b.config.get_bool("use_double_wide_mlp", False)
    dense = b.mlp(index, inner=b.config.get_int("intermediate_size") * (2 if doubled else 1))
    plain = b.layer(index, _attention(b, index, settings), dense)
    branches = [*b.with_output_norms(index, plain, "post_attention_layernorm", "post_feedforward_layernorm").branches]
    if b.config.get_bool("enable_moe_block", False):
        names = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        after_dense, before_moe, after_moe = (b.norm(b.at(index, name)) for name in names)
        sides = (replace(branches[1], output_norm=after_dense), Branch(before_moe, _moe(b, index), after_moe))
        branches[1] = Branch(None, SideBySide(sides, b.hidden), branches[1].output_norm)
    if inputs:
        gate = linear(b.at(index, "per_layer_input_gate"), inputs.norm.size, b.hidden)
        out = linear(b.at(index, "per_layer_projection"), b.hidden, inputs.norm.size)
        output_norm = b.norm(b.at(index, "post_per_layer_input_norm"))
        branches.append(Branch(None, InputGate(gate, out, b.activation), output_norm))
    branches[-1] = replace(branches[-1], scalar=Vector(b.at(index, "layer_scalar"), 1))
    return Layer(tuple(branches))


def _attention(b: SpecBuilder, index: int, settings: LayerSettings) -> Attention:
    own = settings.builder
    attention = replace(own.with_head_norms(index, own.attention(index, sliding=settings.sliding)), scale=1.0)
    query, key, value = attention.qkv.parts
    if settings.kv_source is not None:
        qkv = replace(attention.qkv, parts=(query,))
        return replace(attention, qkv=qkv, key_norm=None, kv_source=settings.kv_source)
    values_are_keys = not settings.sliding and b.config.get_bool("attention_k_eq_v", False)
    qkv = replace(attention.qkv, parts=(query, key) if values_are_keys else (query, key, value))
    value_norm = replace(b.norm(b.at(index, "self_attn.v_norm"), own.head_dim), weight=None)
    return replace(attention, qkv=qkv, value_norm=value_norm)


def _moe(b: SpecBuilder, index: int) -> Moe:
    config, at = b.config, b.at(index, "router")
    count = config.get_int("num_experts", minimum=2, maximum=65536)
    inner = config.get_int("moe_intermediate_size")
    return Moe(
        router=replace(linear(f"{at}.proj", count, b.hidden), kept_as="fp32"),
        routing=Routing(config.get_int("top_k_experts", maximum=count)),
        experts=b.with_names(mlp="experts").mlp(index, "{}", inner=inner, count=count),
        router_norm=replace(b.norm(at), weight="scale", factor=b.hidden**-0.5),
        expert_scales=Vector(f"{at}.per_expert_scale", count),
    )


def _layer_inputs(b: SpecBuilder) -> LayerInputs | None:
    config, at = b.config, f"{b.layout.prefix}model"
    size = config.get_int("hidden_size_per_layer_input", 0, minimum=0)
    if not size:
        return None
    tokens, width = (
        config.get_int("vocab_size_per_layer_input", minimum=config.get_int("vocab_size")),
        size * len(b.indices),
    )
    norm = b.norm(f"{at}.per_layer_projection_norm", size)
    return LayerInputs(
        table=linear(f"{at}.embed_tokens_per_layer", tokens, width),
        projection=linear(f"{at}.per_layer_model_projection", width, b.hidden),
        norm=replace(norm, eps=norm.eps * b.hidden),  # as if the projection were first divided by sqrt(hidden)
        table_scale=(size / 2) ** 0.5,
        projection_scale=0.5**0.5,
    )
