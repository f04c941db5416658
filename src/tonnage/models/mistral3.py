"""Mistral Small 3.1 and later: Mistral beside a Pixtral tower."""

from tonnage.models import mistral, towers
from tonnage.models.blueprint import Blueprint
from tonnage.models.spec import ModelSpec


def describe(b: Blueprint) -> ModelSpec:
    text = mistral.describe(towers.text_model(b, "mistral"))
    vision = b.config.section("vision_config")
    width, bias = vision.count("hidden_size", 1024), b.config.flag("multimodal_projector_bias", False)
    merged = b.config.count("spatial_merge_size", 2, least=0) ** 2  # patches to a token; 0 is no merger
    merger = width + merged * width**2 if merged else 0
    projector = text.hidden_size * (width + text.hidden_size + 2 * bias)
    return towers.with_tower(text, towers.pixtral_parameters(vision) + merger + projector)
