"""Qwen3-VL, dense and MoE: Qwen3 with M-RoPE, beside a tower that takes an image whole. Qwen3.5 has the same tower."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tonnage.core.errors import InputError
from tonnage.models.common import towers
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config
from tonnage.models.common.image_processor import ImageProcessorConfig, read_resample
from tonnage.models.common.rope_config import read_mrope_axes
from tonnage.models.common.vit import layer_parameters, read_axial_theta, read_vit
from tonnage.models.families import qwen3, qwen3_moe
from tonnage.spec.image_tower import CLIP_MEAN, CLIP_STD, PIECE_PATCHES, ImageTower, Size, Vit
from tonnage.spec.model import ModelSpec

# Either kind of config may come with either kind of names. The description has those of the text model.
_ALIASES = (
    ("model.language_model.language_model.language_model.", "model."),  # as some releases of transformers 5 save them
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("language_model.", "model."),
    ("visual.", "model.visual."),
)
_PUBLISHED_PROCESSOR = {"min_pixels": 2**16, "max_pixels": 2**24, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_MAX_ASPECT = 200


@dataclass(frozen=True, kw_only=True)
class QwenTower(ImageTower):
    """Qwen3-VL's vision tower. An image is one tile, near its own size. `vit.side` is the position table's."""

    min_scaled_pixels: int
    max_rows: int | None  # a longer image would not fit in the context
    resample: int
    frames: int  # a patch spans this many, and an image is repeated to fill them
    rope_theta: float
    deepstack_blocks: tuple[int, ...]  # of the encoder, whose outputs become a row's further vectors

    max_tiles = 1
    framing = ("<|vision_start|>", "<|vision_end|>")

    @property
    def tile_rows(self) -> int:
        """Rounding adds at most a line and a column, which are longest where the image is thinnest."""

        def rounded_up(pixels: int) -> int:
            rows = pixels / self.row_side**2
            return math.ceil(rows + math.sqrt(rows * _MAX_ASPECT) + math.sqrt(rows / _MAX_ASPECT) + 1)

        most = self.max_scaled_pixels // self.row_side**2
        one_line = math.isqrt((most + 1) * _MAX_ASPECT)  # a side is never scaled down to nothing
        rows = max(min(most, rounded_up(self.max_pixels)), one_line, rounded_up(self.min_scaled_pixels))
        return min(rows, self.max_rows or rows)

    def activation_bytes(self, value_bytes: int) -> int:
        """The hidden states, keys and values are whole. All else exists for a piece, and the rows go to the host."""
        vit, piece = self.vit, min(self.tile_patches, PIECE_PATCHES)
        embedding = 4 * (2 * vit.patches * vit.width + 4 * piece * self.frames * 3 * vit.patch**2)
        of_piece = vit.attention_values(piece) + vit.mlp_values(piece) + piece * self.hidden
        return value_bytes * (3 * self.tile_patches * vit.width + of_piece) + embedding

    @property
    def fp32_parameters(self) -> int:
        mergers = (1 + len(self.deepstack_blocks)) * (3 * self.vit.width * self.merge**2 + self.hidden)
        return super().fp32_parameters + (self.frames - 1) * 3 * self.vit.patch**2 * self.vit.width + mergers

    def placeholder(self, index: int) -> str:
        return "<|image_pad|>"

    def scaled(self, size: Size) -> Size:
        """To the nearest whole rows, or else by its area into the limits."""
        if max(size) > _MAX_ASPECT * min(size):
            raise InputError(
                f"the image is {size.width} x {size.height} pixels, and this model takes none that is more than "
                f"{_MAX_ASPECT} times as long as it is wide: crop or pad it",
                "image",
            )
        step, area = self.row_side, size.width * size.height
        grid = [round(side / step) for side in size]
        if math.prod(grid) * step**2 > self.max_scaled_pixels:
            ratio = math.sqrt(area / self.max_scaled_pixels)
            grid = [max(1, math.floor(side / ratio / step)) for side in size]
        elif math.prod(grid) * step**2 < self.min_scaled_pixels:
            ratio = math.sqrt(self.min_scaled_pixels / area)
            grid = [math.ceil(side * ratio / step) for side in size]
        return Size(grid[0] * step, grid[1] * step)

    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        yield math.prod(self.row_grid(size))


def describe(b: SpecBuilder) -> ModelSpec:
    return with_tower(b, qwen3.describe(_text_model(b, "qwen3_vl_text")), [8, 16, 24])


def describe_moe(b: SpecBuilder) -> ModelSpec:
    text = _text_model(b, "qwen3_vl_moe_text").overriding(norm_topk_prob=True)  # transformers never reads the key
    text = text.with_defaults(num_key_value_heads=16, num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    return with_tower(b, qwen3_moe.describe(text), [8, 16, 24])


def _text_model(b: SpecBuilder, model_type: str) -> SpecBuilder:
    text = text_model(b, model_type).with_rope_defaults(rope_theta=5e5)
    return text.with_defaults(max_position_embeddings=128000).overriding(use_sliding_window=False)


def text_model(b: SpecBuilder, model_type: str) -> SpecBuilder:
    text = towers.text_model(b, model_type).with_names(prefix="")
    return text.overriding(tie_word_embeddings=True) if b.config.get_bool("tie_word_embeddings", False) else text


def with_tower(b: SpecBuilder, text: ModelSpec, usual_deepstack: list[int] | None = None) -> ModelSpec:
    """Counts the tower's parameters and sets its tensors apart. Without `usual_deepstack`, the model has none."""
    vision = b.config.get_section("vision_config")
    vit, merge, frames = _shape(vision)
    merged, taps = vit.width * merge**2, len(_deepstack_blocks(vision, vit, usual_deepstack))
    embeddings = vit.width * (3 * frames * vit.patch**2 + 1 + vit.patches)
    mergers = (1 + taps) * (merged + 1) * (merged + vision.get_int("out_hidden_size", 3584))
    parameters = embeddings + vit.layers * layer_parameters(vit.width, vit.inner) + mergers
    parameters += 2 * (vit.width + taps * merged)  # the mergers' norms
    unused = (*text.unused_prefixes, "model.visual.")
    parameters = parameters if b.config.has("vision_config") else 0
    return replace(text, tower_parameters=parameters, unused_prefixes=unused, prefix_aliases=_ALIASES)


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower:
    return read_tower(b, text, processor, token=151655, sections=[24, 20, 20], usual_deepstack=[8, 16, 24])


def read_tower(
    b: SpecBuilder,
    text: ModelSpec,
    processor: ImageProcessorConfig,
    *,
    token: int,
    sections: list[int],
    usual_deepstack: list[int] | None = None,
) -> ImageTower:
    """The keyword arguments are the defaults of the family's config class."""
    vision = b.config.get_section("vision_config")
    vit, merge, frames = _shape(vision)
    if vision.get_int("out_hidden_size", 3584) != text.hidden_size:
        vision.refuse("out_hidden_size", f"should be the text model's hidden_size of {text.hidden_size}")
    processor = processor.or_published(_PUBLISHED_PROCESSOR)
    settings = processor.settings("min_pixels", "max_pixels", "size")
    shape = {"patch_size": vit.patch, "merge_size": merge, "temporal_patch_size": frames}
    settings.require_usual(shape, "it should be as in the model's vision_config")
    blocks = _deepstack_blocks(vision, vit, usual_deepstack)
    pairs = max((len(rope.frequencies) for rope in text.ropes), default=0)
    return QwenTower(
        **processor.common(b.config, "image_token_id", token, text, CLIP_MEAN, CLIP_STD),
        vit=vit,
        merge=merge,
        mrope_axes=read_mrope_axes(b.config.get_section("text_config"), pairs, sections),
        deepstack_layers=len(blocks),
        min_scaled_pixels=_pixel_limit(processor, "min_pixels", "shortest_edge", 56 * 56),
        max_scaled_pixels=_pixel_limit(processor, "max_pixels", "longest_edge", 28 * 28 * 1280),
        max_rows=processor.max_tokens,
        resample=read_resample(settings, 3),
        frames=frames,
        rope_theta=read_axial_theta(vision, vit.width // vit.heads, 1e4),
        deepstack_blocks=blocks,
    )


def _shape(vision: Config) -> tuple[Vit, int, int]:
    """The encoder, the patches to a row's side, and the frames of a patch."""
    vision.require_usual({"in_channels": 3})
    patch, positions = vision.get_int("patch_size", 16), vision.get_int("num_position_embeddings", 2304)
    if math.isqrt(positions) ** 2 != positions:
        vision.refuse("num_position_embeddings", "should be a square")
    layers, heads = vision.get_int("depth", 27, maximum=4096), vision.get_int("num_heads", 16)
    usual = Vit(1152, 4304, layers, heads, patch, math.isqrt(positions) * patch, "gelu_pytorch_tanh", 1e-6)
    vit = read_vit(vision.overriding(image_size=None, layer_norm_eps=None), usual)
    return vit, vision.get_int("spatial_merge_size", 2, maximum=16), vision.get_int("temporal_patch_size", 2)


def _deepstack_blocks(vision: Config, vit: Vit, usual: list[int] | None) -> tuple[int, ...]:
    if usual is None:
        return ()
    listed = vision.with_defaults(deepstack_visual_indexes=usual).get_list("deepstack_visual_indexes")
    blocks = tuple(listed.get_int(key, minimum=0, maximum=vit.layers - 1) for key in listed.values)
    if list(blocks) != sorted(set(blocks)):
        vision.refuse("deepstack_visual_indexes", "should rise")
    return blocks


def _pixel_limit(processor: ImageProcessorConfig, key: str, size_key: str, usual: int) -> int:
    """A flag beats the model's files. Within each, the older key beats the one in `size`, as in transformers."""
    for settings in (processor.flag, processor.stated):
        if settings.has(key):
            return settings.get_int(key)
        size = settings.get_section("size")
        size.require_only(
            ("shortest_edge", "longest_edge", "min_pixels", "max_pixels"),
            "it takes longest_edge and shortest_edge, in pixels",
        )
        if size.has(size.first_key(size_key, key)):
            return size.get_int(size.first_key(size_key, key))
    return usual
