"""Phi-3 and Phi-4: Mistral with fused projections, and often LongRoPE."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tonnage.core.sizes import ceil_div
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.image_processor import ImageProcessorConfig
from tonnage.models.common.vit import clip_parameters, read_vit, up_to_output
from tonnage.spec.image_tower import CLIP_MEAN, CLIP_STD, ImageTower, Size, Vit
from tonnage.spec.model import ModelSpec

# The config only names its tower, ViT-L/14 at 336 pixels. A `vision_config` may describe another.
_CLIP_LARGE = Vit(1024, 4096, 24, 16, 14, 336, "quick_gelu", 1e-5)


@dataclass(frozen=True, kw_only=True)
class Phi3Tower(ImageTower):
    """Phi-3-Vision's CLIP tower.

    Rows run line by line across all the tiles, then across a view of the whole image.

    A learned separator ends each line, and another lies between the two views.
    """

    crops: int

    @property
    def max_tiles(self) -> int:
        return self.crops + 1

    @property
    def open_tiles(self) -> int:
        return self.crops + 1  # a line may cross all the crops, and the separators count as one more

    def placeholder(self, index: int) -> str:
        return f"<|image_{index + 1}|>"

    def scaled(self, size: Size) -> Size:
        """The longer side takes as many whole tiles as it can."""
        ratio = max(size) / min(size)
        tiles = max(count for count in range(1, self.crops + 1) if count * math.ceil(count / ratio) <= self.crops)
        longer = tiles * self.vit.side
        shorter = max(1, int(longer / ratio))
        return Size(longer, shorter) if size.width >= size.height else Size(shorter, longer)

    def grid(self, size: Size) -> Size:
        """In tiles, to which the scaled image is padded."""
        return Size(*(ceil_div(pixels, self.vit.side) for pixels in self.scaled(size)))

    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        grid, across = self.grid(size), math.isqrt(self.tile_rows)
        yield grid.height * across * (grid.width * across + 1) + 1 + across * (across + 1)


def describe(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    b = b.with_names(qkv=("qkv_proj",), gate_up=("gate_up_proj",))
    return b.model(b.layer(i, b.attention(i, sliding=True), b.mlp(i)) for i in b.indices)


def describe_with_tower(b: SpecBuilder) -> ModelSpec:
    """Four patches make a token, which passes through two linear layers."""
    text, vit = describe(b), read_vit(b.config.get_section("vision_config"), _CLIP_LARGE)
    merged = 4 * vit.width
    projector = text.hidden_size * (merged + text.hidden_size + 2) + 2 * merged  # with two learned separators
    return replace(
        text,
        tower_parameters=clip_parameters(vit) + projector,
        unused_prefixes=(*text.unused_prefixes, "model.vision_embed_tokens."),
    )


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower:
    embedding, clip = b.config.get_section("embd_layer"), b.config.get_section("img_processor")
    embedding.require_on("use_hd_transform", "with_learnable_separator")
    embedding.get_choice("hd_transform_order", {"sub_glb": None}, "sub_glb")
    embedding.get_choice("projection_cls", {"mlp": None}, "mlp")
    clip.get_choice("type_feature", {"patch": None}, "patch")
    vit = read_vit(b.config.get_section("vision_config"), _CLIP_LARGE)
    return Phi3Tower(
        **processor.common(b.config, "image_token_id", 32044, text, CLIP_MEAN, CLIP_STD),
        vit=up_to_output(vit, clip, "layer_idx", -2),
        merge=2,
        crops=processor.settings("num_crops").get_int("num_crops", 16, maximum=64),
    )
