"""Mistral Small 3.1 and later, Ministral 3 and Devstral Small 2: a text model beside a Pixtral tower."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tonnage.core.sizes import ceil_div
from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.image_processor import ImageProcessorConfig
from tonnage.models.common.vit import ACTIVATIONS, pixtral_parameters, read_vit, up_to_output
from tonnage.models.families import ministral3, mistral
from tonnage.spec.image_tower import CLIP_MEAN, CLIP_STD, PIECE_PATCHES, ImageTower, Size, Vit
from tonnage.spec.model import ModelSpec


@dataclass(frozen=True, kw_only=True)
class PixtralTower(ImageTower):
    """Pixtral's vision tower. An image is one tile, of any shape: all its patches attend to each other."""

    longest_edge: int
    rope_theta: float
    has_merger: bool
    merger_eps: float | None  # of the norm before the merger, if there is one
    projector_bias: bool
    projector_activation: str
    mistral_format: bool

    @property
    def max_tiles(self) -> int:
        return 1

    def activation_bytes(self, value_bytes: int) -> int:
        """Its MLPs take a piece of the patches at a time."""
        spared = self.vit.mlp_values(max(0, self.tile_patches - PIECE_PATCHES))
        return super().activation_bytes(value_bytes) - value_bytes * spared

    def placeholder(self, index: int) -> str:
        return "[IMG]"

    def scaled(self, size: Size) -> Size:
        """Down to `longest_edge`, then up to whole rows. transformers rounds down where mistral-common rounds."""
        ratio, step = max(1, max(size) / self.longest_edge), self.vit.patch * self.merge
        sides = (round(side / ratio) if self.mistral_format else math.floor(side / ratio) for side in size)
        return Size(*(step * ceil_div(max(1, side), step) for side in sides))

    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        across, lines = self.row_grid(size)
        for line in range(1, lines + 1):
            yield from (across, "[IMG_END]" if line == lines else "[IMG_BREAK]")


def describe(b: SpecBuilder) -> ModelSpec:
    inner = towers.text_model(b, "mistral", "ministral3")
    text = (ministral3 if inner.config.values.get("model_type") == "ministral3" else mistral).describe(inner)
    vision = b.config.get_section("vision_config")
    width, bias = vision.get_int("hidden_size", 1024), b.config.get_bool("multimodal_projector_bias", False)
    merged = b.config.get_int("spatial_merge_size", 2, minimum=0) ** 2  # patches to a token; 0 is no merger
    merger = width + merged * width**2 if merged else 0
    projector = text.hidden_size * (width + text.hidden_size + 2 * bias)
    return towers.with_tower(text, pixtral_parameters(vision) + merger + projector)


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower:
    config, vision = b.config, b.config.get_section("vision_config")
    vit = read_vit(vision, Vit(1024, 4096, 24, 16, 14, 1540, "gelu", 1e-5))
    vit = up_to_output(vit, config, "vision_feature_layer", -1)
    merge = config.get_int("spatial_merge_size", 2, minimum=0)
    settings = processor.settings("size").with_defaults(size={"longest_edge": vit.side})
    settings.require_usual({"resample": 3}, "Tonnage scales this model's images with the bicubic filter, which is 3")
    size = settings.get_section("size")
    longest_edge, step = size.get_int("longest_edge", maximum=vit.side), vit.patch * max(1, merge)
    has_norm = vision.get_bool("add_pre_mm_projector_layer_norm", True)
    return PixtralTower(
        **processor.common(
            config, config.first_key("image_token_id", "image_token_index"), 10, text, CLIP_MEAN, CLIP_STD
        ),
        vit=replace(vit, side=step * ceil_div(longest_edge, step)),
        merge=max(1, merge),
        longest_edge=longest_edge,
        rope_theta=vision.get_section("rope_parameters").get_float("rope_theta", vision.get_float("rope_theta", 1e4)),
        has_merger=merge > 0,
        merger_eps=text.final_norm.eps if has_norm else None,
        projector_bias=config.get_bool("multimodal_projector_bias", False),
        projector_activation=config.get_choice("projector_hidden_act", ACTIVATIONS, "gelu"),
        mistral_format=text.weight_stem == "consolidated",
    )
