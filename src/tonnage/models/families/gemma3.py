"""Gemma 3: Gemma 2 with norms on queries and keys, and five sliding layers, with a RoPE of their own, to a full one.

EmbeddingGemma is Gemma 3 with `use_bidirectional_attention`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tonnage.core.sizes import ceil_div
from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.image_processor import ImageProcessorConfig, read_resample
from tonnage.models.common.rope_config import read_rope
from tonnage.models.common.vit import read_vit, siglip_parameters
from tonnage.models.families import gemma2
from tonnage.spec.image_tower import ImageTower, Size, Vit
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention


class PanAndScan(NamedTuple):
    """The settings by which a long image is also shown as crops along its length."""

    min_side: int
    max_crops: int
    min_aspect: float


@dataclass(frozen=True, kw_only=True)
class Gemma3Tower(ImageTower):
    """Gemma 3's vision tower. An image is scaled to one square tile, and so is each of its crops."""

    resample: int
    pan_and_scan: PanAndScan | None

    @property
    def max_tiles(self) -> int:
        return 1 + (self.pan_and_scan.max_crops if self.pan_and_scan else 0)

    @property
    def fp32_parameters(self) -> int:
        return super().fp32_parameters + self.vit.width * self.hidden

    def placeholder(self, index: int) -> str:
        return "<start_of_image>"

    def scaled(self, size: Size) -> Size:
        return Size(self.vit.side, self.vit.side)

    def crops(self, size: Size) -> list[tuple[int, int, int, int]]:
        """The left, top, right and bottom of each."""
        settings, long, short = self.pan_and_scan, max(size), min(size)
        if not settings or long / short < settings.min_aspect:
            return []
        count = min(settings.max_crops, max(2, min(long // settings.min_side, math.floor(long / short + 0.5))))
        length = ceil_div(long, count)
        if min(length, short) < settings.min_side:
            return []
        ends = [(start, min(long, start + length)) for start in range(0, long, length)]
        return [(start, 0, stop, short) if size.width == long else (0, start, short, stop) for start, stop in ends]

    def surrounding_text(self, size: Size) -> tuple[str, str]:
        return "Here is the original image \n\n" if self.crops(size) else "\n\n", "\n\n"

    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        tile = ("<start_of_image>", self.tile_rows, "<end_of_image>")
        yield from tile
        for index in range(len(self.crops(size))):
            yield "\n\n \n\n" if index else "\n\n and here are some crops to help you see better \n\n"
            yield from tile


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
    causal = not config.get_bool("use_bidirectional_attention", False)
    if not causal:  # the stated window spans both sides
        window = config.get_int("sliding_window") // 2 + 1 if config.has("sliding_window") else None
        b = b.overriding(sliding_window=window, use_bidirectional_attention=None, is_causal=None)

    def attention(index: int) -> Attention:
        sliding = b.layer_is(index, "sliding_attention", (index + 1) % period > 0)
        normed = b.with_head_norms(index, replace(b.attention(index, sliding=sliding), causal=causal))
        return replace(normed, rope=local_rope) if sliding else normed

    # The stated context already includes the stretch of its linear scaling.
    return replace(gemma2.model(b, map(attention, b.indices)), max_context=config.get_int("max_position_embeddings"))


def describe_with_tower(b: SpecBuilder) -> ModelSpec:
    b.config.get_section("text_config").require_unset("use_bidirectional_attention")
    text, vision = describe(towers.text_model(b, "gemma3_text")), b.config.get_section("vision_config")
    projector = vision.get_int("hidden_size", 768) * (text.hidden_size + 1)
    return towers.with_tower(text, siglip_parameters(vision) + projector)


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower:
    config = b.config
    vit = read_vit(config.get_section("vision_config"), Vit(768, 3072, 12, 12, 16, 224, "gelu_pytorch_tanh", 1e-6))
    rows, across = config.get_int("mm_tokens_per_image", 256), vit.side // vit.patch
    if math.isqrt(rows) ** 2 != rows or across % math.isqrt(rows):
        config.refuse("mm_tokens_per_image", f"should be the square of a divisor of the {across} patches of a side")
    keys = [f"pan_and_scan_{name}" for name in ("min_crop_size", "max_num_crops", "min_ratio_to_activate")]
    settings = processor.settings("do_pan_and_scan", *keys)
    settings.require_usual({"size": {"height": vit.side, "width": vit.side}}, f"the tower takes {vit.side} a side")
    crops = PanAndScan(
        settings.get_int(keys[0], 256), settings.get_int(keys[1], 4, maximum=64), settings.get_float(keys[2], 1.2)
    )
    token_key = config.first_key("image_token_id", "image_token_index")
    return Gemma3Tower(
        **processor.common(config, token_key, 262144, text, (0.5,) * 3, (0.5,) * 3),
        vit=vit,
        merge=across // math.isqrt(rows),
        bidirectional_layers=frozenset(range(len(text.layers))),
        resample=read_resample(settings, 2),
        pan_and_scan=crops if settings.get_bool("do_pan_and_scan", False) else None,
    )
