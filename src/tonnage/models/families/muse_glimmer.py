"""Muse-Glimmer: Gemma 2's four norms in a layer, gated attention, and no RoPE in the layers that have no window.

Its image tower is counted but not run.
"""

from dataclasses import replace

from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.models.common.config import Config
from tonnage.models.common.vit import layer_parameters
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Norm


def describe(b: SpecBuilder) -> ModelSpec:
    text = _text_model(towers.text_model(b, "muse_glimmer_text"))
    parameters = _tower_parameters(b.config, text.hidden_size)
    return towers.with_tower(text, parameters, "vision_adapter.", "vision_projection.")


def _text_model(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(num_key_value_heads=2, head_dim=128, max_position_embeddings=131072, sliding_window=2048)
    b = b.with_defaults(rms_norm_eps=1e-5, final_logit_softcapping=20)
    if b.config.has("hidden_activation"):
        b = b.overriding(hidden_act=b.config.values["hidden_activation"])
    b = b.with_names(mlp_norm="pre_feedforward_layernorm", norm_offset=1.0)
    config, after = b.config, b.overriding(rms_norm_eps=b.config.get_float("post_norm_eps", 1e-8))
    has_rope = _layers_with_rope(b)

    def layer(index: int) -> Layer:
        attention = _attention(b, index)
        plain = b.layer(index, attention if has_rope[index] else replace(attention, rope=Rope(())), b.mlp(index))
        return after.with_output_norms(index, plain, "post_attention_layernorm", "post_feedforward_layernorm")

    spec = b.model(map(layer, b.indices))
    multiplier = config.get_float("output_multiplier", 0.19611613513818404)
    return replace(
        spec,
        embedding_norm=_unscaled_norm(b, f"{spec.embedding.parts[0].module}.embed_norm", b.hidden),
        final_norm=replace(spec.final_norm, offset=0.0, factor=multiplier),
        logit_cap=config.get_float("final_logit_softcapping") if config.has("final_logit_softcapping") else None,
    )


def _is_usually_sliding(b: SpecBuilder, index: int) -> bool:
    return (len(b.indices) - 1 - index) % 4 > 0


def _layers_with_rope(b: SpecBuilder) -> list[bool]:
    """As in transformers, a layer's entry only says whether it has the model's RoPE."""
    if not b.config.has("layer_rope_theta"):
        return [_is_usually_sliding(b, index) for index in b.indices]
    listed = b.config.get_list("layer_rope_theta", len(b.indices))
    thetas = [listed.get_float(key, positive=False) for key in listed.values]
    if len(set(thetas) - {0}) > 1:
        b.config.refuse("layer_rope_theta", "should hold one base, and zeros for the layers without RoPE")
    return [theta != 0 for theta in thetas]


def _attention(b: SpecBuilder, index: int) -> Attention:
    attention, at = b.attention(index, sliding=_is_usually_sliding(b, index)), b.at(index, "self_attn")
    return replace(
        attention,
        scale=attention.scale * b.config.get_float("qk_scale_factor", 3.87),
        query_norm=_unscaled_norm(b, f"{at}.q_norm", b.head_dim),
        key_norm=_unscaled_norm(b, f"{at}.k_norm", b.head_dim),
        gate=linear(f"{at}.gate_proj", attention.out.columns, b.hidden),
    )


def _unscaled_norm(b: SpecBuilder, module: str, size: int) -> Norm:
    return replace(b.norm(module, size), weight=None)


def _tower_parameters(config: Config, hidden: int) -> int:
    vision = config.get_section("vision_config")
    width, projector = vision.get_int("hidden_size", 1536), config.get_int("projector_hidden_size", 4096)
    patch = 3 * vision.get_int("patch_temporal", 2) * vision.get_int("patch_size", 14) ** 2
    positions = vision.get_int("pos_emb_height", 32) * vision.get_int("pos_emb_width", 32)
    layer = layer_parameters(width, vision.get_int("intermediate_size", 8960))
    tower = width * (patch + positions + 4) + vision.get_int("num_hidden_layers", 50) * layer
    return tower + projector * (config.get_int("out_hidden_size", 6144) + projector + hidden)
