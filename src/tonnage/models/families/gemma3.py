"""Gemma 3: Gemma 2 with norms on queries and keys, and five sliding layers, with a RoPE of their own, to a full one."""

from dataclasses import replace

from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.rope_config import read_rope
from tonnage.models.common.vit import siglip_parameters
from tonnage.models.families import gemma2
from tonnage.spec.mixers import Attention
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    b = gemma2.adapted(b).with_defaults(vocab_size=262208, max_position_embeddings=131072)
    config, by_kind = b.config, b.config.get_section("rope_parameters")
    period = config.get_int(config.first_key("sliding_window_pattern", "_sliding_window_pattern"), 6)
    if unknown := by_kind.values.keys() - {"full_attention", "sliding_attention"}:
        by_kind.refuse(min(unknown), "Gemma 3 takes its settings under full_attention and sliding_attention")
    local = {
        "rope_parameters": by_kind.get_section("sliding_attention").values,
        "rope_theta": config.get_float("rope_local_base_freq") if config.has("rope_local_base_freq") else None,
    }
    local_rope = read_rope(replace(config, values=local), b.head_dim)
    b = b.overriding(rope_parameters=by_kind.get_section("full_attention").values).with_rope_defaults(rope_theta=1e6)

    def attention(index: int) -> Attention:
        sliding = b.layer_is(index, "sliding_attention", (index + 1) % period > 0)
        normed = b.with_head_norms(index, b.attention(index, sliding=sliding))
        return replace(normed, rope=local_rope) if sliding else normed

    # The stated context already includes the stretch of its linear scaling.
    return replace(gemma2.model(b, map(attention, b.indices)), max_context=config.get_int("max_position_embeddings"))


def describe_with_tower(b: SpecBuilder) -> ModelSpec:
    text, vision = describe(towers.text_model(b, "gemma3_text")), b.config.get_section("vision_config")
    projector = vision.get_int("hidden_size", 768) * (text.hidden_size + 1)
    return towers.with_tower(text, siglip_parameters(vision) + projector)
