"""Models that wrap a text model and an image tower. The tower's parameters are counted, and its tensors left unread."""

from dataclasses import replace

from tonnage.models.blueprint import Blueprint
from tonnage.models.config import Config
from tonnage.models.spec import ModelSpec

# transformers has saved these models under three sets of names. The first is the published one.
_ALIASES = (
    ("language_model.model.", "language_model.model."),
    ("language_model.lm_head.", "language_model.lm_head."),
    ("language_model.", "language_model.model."),
    ("model.language_model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
    ("model.", ""),
)
_TOWERS = {
    "model": ("vision_tower.", "multi_modal_projector."),
    "consolidated": ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm."),
}


def text_model(b: Blueprint, *model_types: str) -> Blueprint:
    text = b.config.section("text_config")
    text.choice("model_type", dict.fromkeys(model_types), model_types[0])
    # The wrapper says true by default, even around an untied model, so only its false counts.
    if not b.config.flag("tie_word_embeddings", True):
        text = text.overriding(tie_word_embeddings=False)
    return replace(b, config=text).laid_out(prefix="language_model." if b.layout.stem == "model" else "")


def with_tower(text: ModelSpec, parameters: int) -> ModelSpec:
    unused = (*text.unused_prefixes, *_TOWERS[text.weight_stem])
    return replace(text, tower_parameters=parameters, unused_prefixes=unused, prefix_aliases=_ALIASES)


def siglip_parameters(vision: Config) -> int:
    width, inner = vision.count("hidden_size", 768), vision.count("intermediate_size", 3072)
    patch = vision.count("patch_size", 16)
    positions = (vision.count("image_size", 224) // patch) ** 2
    embeddings = width * (vision.count("num_channels", 3) * patch**2 + 1 + positions)
    layer = _vit_layer(width, inner)
    pooling = layer - width if vision.flag("vision_use_head", True) else 0  # a layer with one norm, and a probe
    return embeddings + vision.count("num_hidden_layers", 12) * layer + 2 * width + pooling


def clip_large_parameters() -> int:
    """ViT-L/14 at 336 pixels: a class token, 24 x 24 patches, and a norm before and after its 24 layers."""
    return 1024 * (1 + 3 * 14**2 + (1 + 24**2) + 4) + 24 * _vit_layer(1024, 4096)


def pixtral_parameters(vision: Config) -> int:
    width, inner = vision.count("hidden_size", 1024), vision.count("intermediate_size", 4096)
    embeddings = width * (vision.count("num_channels", 3) * vision.count("patch_size", 14) ** 2 + 1)
    return embeddings + vision.count("num_hidden_layers", 24) * width * (4 * width + 3 * inner + 2)


def _vit_layer(width: int, inner: int) -> int:
    """Attention, an MLP and two norms, all with biases."""
    return 4 * width * (width + 1) + inner * (width + 1) + width * (inner + 1) + 4 * width
