"""Checkpoints that hold a whole text model beside an image tower, as Gemma 3's and Mistral 3's do."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import UnknownArchitectureError
from tonnage.spec.model import ModelSpec

# transformers has saved these models under three sets of names. The first is the published one.
_ALIASES = (
    ("language_model.model.", "language_model.model."),
    ("language_model.lm_head.", "language_model.lm_head."),
    ("language_model.", "language_model.model."),
    ("model.language_model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
    ("vision_tower.vision_model.", "vision_tower."),
    ("model.vision_tower.vision_model.", "vision_tower."),
    ("model.", ""),
)
_TOWERS = {
    "model": ("vision_tower.", "multi_modal_projector."),
    "consolidated": ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm."),
}


def text_model(b: SpecBuilder, *model_types: str) -> SpecBuilder:
    text = b.config.get_section("text_config")
    text.raising(UnknownArchitectureError).get_choice("model_type", dict.fromkeys(model_types), model_types[0])
    # The wrapper says true by default, even around an untied model, so only its false counts.
    if not b.config.get_bool("tie_word_embeddings", True):
        text = text.overriding(tie_word_embeddings=False)
    return replace(b, config=text).with_names(prefix="language_model." if b.layout.stem == "model" else "")


def with_tower(text: ModelSpec, parameters: int, *prefixes: str) -> ModelSpec:
    """`prefixes` are those of the tower's tensors, besides the usual ones."""
    unused = (*text.unused_prefixes, *_TOWERS[text.weight_stem], *prefixes)
    return replace(text, tower_parameters=parameters, unused_prefixes=unused, prefix_aliases=_ALIASES)
