"""Gemma 4's images: a tower on the whole image or, in the unified model, one GEMM for each large patch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tonnage.core.errors import InputError
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.gemma4_encoders import patch_embedder_parameters, vision_tower_parameters
from tonnage.models.common.image_processor import ImageProcessorConfig, read_resample
from tonnage.models.common.vit import ACTIVATIONS, read_axial_theta, read_vit
from tonnage.spec.image_tower import ImageTower, Size, Vit
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention

_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the budgets that the models were trained with


@dataclass(frozen=True, kw_only=True)
class Gemma4Images(ImageTower):
    """What both kinds share. An image is one tile, scaled up or down to at most `soft_tokens` rows.

    `vit.side` is the longest side that the table of positions covers.
    """

    soft_tokens: int
    resample: int

    max_tiles = 1

    @property
    def tile_rows(self) -> int:
        return self.soft_tokens

    @property
    def fp32_parameters(self) -> int:
        return super().fp32_parameters + 2 * self.vit.side // self.vit.patch * self.vit.width

    def placeholder(self, index: int) -> str:
        return "<|image|>"

    def scaled(self, size: Size) -> Size:
        step = self.row_side
        ratio = math.sqrt(self.soft_tokens * step**2 / (size.width * size.height))
        grid = [math.floor(ratio * side / step) for side in size]
        if not all(grid):  # too thin for a whole row across
            grid = [min(max(size) // min(size), self.soft_tokens) if rows else 1 for rows in grid]
        return Size(grid[0] * step, grid[1] * step)

    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        if max(self.scaled(size)) > self.vit.side:
            raise InputError(
                f"the image is {size.width} x {size.height} pixels, too thin for this model: pad it", "image"
            )
        yield from ("<|image>", math.prod(self.row_grid(size)), "<image|>")


@dataclass(frozen=True, kw_only=True)
class Gemma4Tower(Gemma4Images):
    """Gemma 4's vision tower."""

    head_dim: int
    kv_heads: int
    rope_theta: float
    clips: bool  # each GEMM's input and output, to stored bounds
    standardizes: bool  # the pooled features, by a stored bias and scale


@dataclass(frozen=True, kw_only=True)
class Gemma4Embedder(Gemma4Images):
    """The unified model's embedder of patches: a `vit` with no layers."""

    @property
    def fp32_parameters(self) -> int:
        vit = self.vit
        return 6 * vit.patch**2 + vit.width * (5 + 2 * vit.side // vit.patch)

    def activation_bytes(self, value_bytes: int) -> int:
        """With the patches' own copies, which are as wide as its states. One of them is in fp32."""
        return super().activation_bytes(value_bytes) + (2 * value_bytes + 4) * self.tile_rows * 3 * self.vit.patch**2


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower | None:
    if not b.config.has("vision_config"):
        return None
    vision = b.config.get_section("vision_config")
    patch, head_dim = vision.get_int("patch_size", 16), vision.get_int("head_dim", 64)
    usual = Vit(
        width=768,
        inner=3072,
        layers=16,
        heads=12,
        patch=patch,
        side=patch * vision.get_int("position_embedding_size", 10240),
        activation=vision.get_choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        eps=vision.get_float("rms_norm_eps", 1e-6),
    )
    vit = read_vit(vision.overriding(image_size=None, hidden_act=None, layer_norm_eps=None), usual)
    kv_heads = vision.get_int("num_key_value_heads", 12)
    if vit.heads % kv_heads:
        vision.refuse("num_key_value_heads", f"should divide the {vit.heads} attention heads")
    return Gemma4Tower(
        **_common(b, text, processor, vision_tower_parameters(vision, text.hidden_size), None),
        vit=vit,
        merge=vision.get_int("pooling_kernel_size", 3),
        head_dim=head_dim,
        kv_heads=kv_heads,
        rope_theta=read_axial_theta(vision, head_dim, 100),
        clips=vision.get_bool("use_clipped_linears", False),
        standardizes=vision.get_bool("standardize", False),
    )


def describe_embedder(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower | None:
    if not b.config.has("vision_config"):
        return None
    vision = b.config.get_section("vision_config")
    patch = vision.get_int("patch_size", 16) * vision.get_int("pooling_kernel_size", 3)
    width, side = vision.get_int("mm_embed_dim", 3840), patch * vision.get_int("mm_posemb_size", 1120)
    vision.require_usual({"output_proj_dims": width}, "should be the same as mm_embed_dim")
    return Gemma4Embedder(
        **_common(b, text, processor, patch_embedder_parameters(vision, text.hidden_size), "vision"),
        vit=Vit(width, 0, 0, 1, patch, side, "", vision.get_float("rms_norm_eps", 1e-6)),
        merge=1,
    )


def _common(
    b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig, parameters: int, usual_mask: str | None
) -> dict[str, Any]:
    """`usual_mask` is the default of use_bidirectional_attention. Full layers stay causal whatever it says."""
    vision, config = b.config.get_section("vision_config"), b.config.get_section("text_config")
    if not processor.stated.get_bool("do_normalize", False):
        neutral = processor.stated.overriding(do_normalize=True, image_mean=[0] * 3, image_std=[1] * 3)
        processor = replace(processor, stated=neutral)
    settings = processor.settings("max_soft_tokens")
    shape = {key: vision.get_int(key, usual) for key, usual in (("patch_size", 16), ("pooling_kernel_size", 3))}
    settings.require_usual(shape, "it should be as in the model's vision_config")
    soft_tokens = settings.get_int("max_soft_tokens", 280)
    if soft_tokens not in _SOFT_TOKENS:
        settings.refuse("max_soft_tokens", f"should be one of {', '.join(map(str, _SOFT_TOKENS))}")
    config = config.with_defaults(use_bidirectional_attention=usual_mask)
    mixers = enumerate(layer.mixer for layer in text.layers)
    sliding = frozenset(index for index, mixer in mixers if isinstance(mixer, Attention) and mixer.window)
    return {
        **processor.common(b.config, "image_token_id", 258880, text, (0.0,) * 3, (1.0,) * 3),
        "parameters": parameters,  # without the audio encoder's
        "bidirectional_layers": sliding if config.has("use_bidirectional_attention") else frozenset(),
        "embedded_token": config.get_int("pad_token_id", 0, minimum=0, maximum=text.vocab_size - 1),
        "soft_tokens": soft_tokens,
        "resample": read_resample(settings, 3),
    }
