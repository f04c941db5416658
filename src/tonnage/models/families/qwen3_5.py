"""Qwen3.5, 3.6 and 3.8, dense and MoE: Qwen3-Next with the delta net's projections apart, often beside a tower."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.image_processor import ImageProcessorConfig
from tonnage.models.families import qwen3_next, qwen3_vl
from tonnage.spec.image_tower import ImageTower
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    return _model(b, _text_model(b, "qwen3_5_text").with_defaults(num_key_value_heads=4).overriding(num_experts=0))


def describe_moe(b: SpecBuilder) -> ModelSpec:
    return _model(b, _text_model(b, "qwen3_5_moe_text").with_defaults(num_experts=256, num_experts_per_tok=8))


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower:
    return qwen3_vl.read_tower(b, text, processor, token=248056, sections=[11, 11, 10])


def _text_model(b: SpecBuilder, model_type: str) -> SpecBuilder:
    return qwen3_vl.text_model(b, model_type) if b.config.has("text_config") else b


def _model(b: SpecBuilder, text: SpecBuilder) -> ModelSpec:
    return qwen3_vl.with_tower(b, qwen3_next.model(text, interleaved=False))
