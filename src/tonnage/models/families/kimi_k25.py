"""Kimi-K2.5 to 2.7: DeepSeek-V3 beside an image tower, which is counted but not run."""

from dataclasses import replace

from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config
from tonnage.models.common.vit import layer_parameters
from tonnage.models.families import deepseek
from tonnage.spec.model import ModelSpec

_SAVED_LAYERS = ("language_model.model.blocks.", "language_model.model.layers.")  # as transformers saves them


def describe(b: SpecBuilder) -> ModelSpec:
    text = towers.text_model(b, "deepseek_v3", "kimi_k2")
    spec = deepseek.describe_v3(text.overriding(tie_word_embeddings=b.config.get_bool("tie_word_embeddings", True)))
    parameters = _tower_parameters(b.config.get_section("vision_config"), spec.hidden_size)
    spec = towers.with_tower(spec, parameters, "mm_projector.")
    return replace(spec, prefix_aliases=(_SAVED_LAYERS, *spec.prefix_aliases))


def _tower_parameters(vision: Config, hidden: int) -> int:
    def size(key: str, usual: int) -> int:
        """Moonshot's configs put a prefix before transformers' keys."""
        return vision.get_int(vision.first_key(f"vt_{key}", f"init_{key}", key), usual)

    width, merge = size("hidden_size", 1152), vision.get_list("merge_kernel_size")
    merged = width * merge.get_int("merge_kernel_size[0]", 2) * merge.get_int("merge_kernel_size[1]", 2)
    embeddings = width * (3 * size("patch_size", 14) ** 2 + 1 + size("pos_emb_height", 64) * size("pos_emb_width", 64))
    layers = size("num_hidden_layers", 27) * layer_parameters(width, size("intermediate_size", 4304))
    return embeddings + layers + 4 * width + (merged + 1) * (merged + hidden)  # two norms, and the projector
