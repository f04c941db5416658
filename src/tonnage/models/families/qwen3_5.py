"""Qwen3.5, 3.6 and 3.8, dense and MoE: Qwen3-Next with the delta net's projections apart, often beside a tower."""

from dataclasses import replace

from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config
from tonnage.models.families import qwen3_next
from tonnage.spec.model import ModelSpec

# Either kind of config may come with either kind of names. The description has those of the text model.
_ALIASES = (
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("language_model.", "model."),
    ("visual.", "model.visual."),
)


def describe(b: SpecBuilder) -> ModelSpec:
    return _model(b, _text_model(b, "qwen3_5_text").with_defaults(num_key_value_heads=4).overriding(num_experts=0))


def describe_moe(b: SpecBuilder) -> ModelSpec:
    return _model(b, _text_model(b, "qwen3_5_moe_text").with_defaults(num_experts=256, num_experts_per_tok=8))


def _text_model(b: SpecBuilder, model_type: str) -> SpecBuilder:
    if not b.config.has("text_config"):
        return b
    text = towers.text_model(b, model_type).with_names(prefix="")
    return text.overriding(tie_word_embeddings=True) if b.config.get_bool("tie_word_embeddings", False) else text


def _model(b: SpecBuilder, text: SpecBuilder) -> ModelSpec:
    spec = qwen3_next.model(text, interleaved=False)
    tower = _tower_parameters(b.config.get_section("vision_config")) if b.config.has("vision_config") else 0
    unused = (*spec.unused_prefixes, "model.visual.")
    return replace(spec, tower_parameters=tower, unused_prefixes=unused, prefix_aliases=_ALIASES)


def _tower_parameters(vision: Config) -> int:
    width, inner = vision.get_int("hidden_size", 1152), vision.get_int("intermediate_size", 4304)
    patch = vision.get_int("in_channels", 3) * vision.get_int("temporal_patch_size", 2)
    patch *= vision.get_int("patch_size", 16) ** 2
    embeddings = width * (patch + 1 + vision.get_int("num_position_embeddings", 2304))
    layer = 4 * width * (width + 1) + inner * (width + 1) + width * (inner + 1) + 4 * width
    merged = width * vision.get_int("spatial_merge_size", 2) ** 2
    merger = 2 * width + (merged + 1) * (merged + vision.get_int("out_hidden_size", 3584))
    return embeddings + vision.get_int("depth", 27) * layer + merger
