"""SmolVLM and Idefics3: Llama beside a SigLIP tower, which sees an image tile by tile, and then whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tonnage.core.sizes import ceil_div
from tonnage.models.common.builder import SpecBuilder
from tonnage.models.common.config import Config, UnknownArchitectureError
from tonnage.models.common.image_processor import ImageProcessorConfig, read_resample
from tonnage.models.common.vit import read_merge, read_vit, siglip_parameters
from tonnage.models.families import llama
from tonnage.spec.image_tower import ImageTower, Size, Vit
from tonnage.spec.model import ModelSpec

_FRAME = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # transformers scales no image beyond it
_SIGLIP = {"hidden_size": 1152, "patch_size": 32, "vision_use_head": False}


@dataclass(frozen=True, kw_only=True)
class SmolVlmTower(ImageTower):
    """SmolVLM's SigLIP tower, which encodes a grid of tiles and then a view of the whole image."""

    longest_edge: int
    splits: bool
    resample: int  # one of Pillow's filters

    @property
    def max_tiles(self) -> int:
        return self.tiles(Size(1, 1))

    def placeholder(self, index: int) -> str:
        return "<image>"

    def scaled(self, size: Size) -> Size:
        """The longer side becomes `longest_edge`, and the shorter one even."""
        ratio = size.width / size.height
        shorter = int(self.longest_edge / ratio if ratio >= 1 else self.longest_edge * ratio)
        shorter = max(1, shorter + shorter % 2)
        return Size(self.longest_edge, shorter) if ratio >= 1 else Size(shorter, self.longest_edge)

    def grid(self, size: Size) -> Size:
        """In tiles, to which the scaled image is stretched. It is empty if the view of the whole is all there is."""
        (width, height), side = self.scaled(size), self.vit.side
        ratio, longer = width / height, ceil_div(max(width, height), side)
        if longer == 1 or not self.splits:
            return Size(0, 0)
        shorter = ceil_div(int(longer * side / ratio if ratio >= 1 else longer * side * ratio), side)
        return Size(longer, max(1, shorter)) if ratio >= 1 else Size(max(1, shorter), longer)

    def tiles(self, size: Size) -> int:
        grid = self.grid(size)
        return grid.width * grid.height + 1

    def prompt_replacement(self, size: Size) -> Iterator[str | int]:
        grid, gap = self.grid(size), ""
        for row in range(1, grid.height + 1):
            for column in range(1, grid.width + 1):
                yield from (f"{gap}{_FRAME}<row_{row}_col_{column}>", self.tile_rows)
                gap = "\n" if column == grid.width else ""
        yield from (f"{gap * 2}{_FRAME}<global-img>", self.tile_rows, _FRAME)


def describe(b: SpecBuilder) -> ModelSpec:
    config, vision = b.config.get_section("text_config"), b.config.get_section("vision_config").with_defaults(**_SIGLIP)
    config.raising(UnknownArchitectureError).get_choice("model_type", {"llama": None}, "llama")
    config = config.overriding(tie_word_embeddings=b.config.get_bool("tie_word_embeddings", False))
    names = {"embedding": "embed_tokens", "layers": "layers", "final_norm": "norm"}
    text = llama.describe(
        replace(b, config=config).with_names(**{k: f"model.text_model.{v}" for k, v in names.items()})
    )
    connector = text.hidden_size * vision.get_int("hidden_size") * b.config.get_int("scale_factor", 2) ** 2
    return replace(
        text,
        tower_parameters=siglip_parameters(vision) + connector,
        unused_prefixes=(*text.unused_prefixes, "model.vision_model.", "model.connector."),
    )


def describe_tower(b: SpecBuilder, text: ModelSpec, processor: ImageProcessorConfig) -> ImageTower:
    vision = b.config.get_section("vision_config").with_defaults(**_SIGLIP)
    vit = read_vit(vision, Vit(1152, 3072, 12, 16, 32, 224, "gelu_pytorch_tanh", 1e-6))
    usual = {"longest_edge": vision.get_section("size").get_int("longest_edge", min(4 * vit.side, _LONGEST_EDGE))}
    settings = processor.settings("size", "do_image_splitting", "max_image_size").with_defaults(size=usual)
    _require_tile_size(settings, vit)
    return SmolVlmTower(
        **processor.common(b.config, "image_token_id", 128257, text, (0.5,) * 3, (0.5,) * 3),
        vit=vit,
        merge=read_merge(b.config, "scale_factor", vit),
        longest_edge=settings.get_section("size").get_int("longest_edge", maximum=_LONGEST_EDGE),
        splits=settings.get_bool("do_image_splitting", True),
        resample=read_resample(settings, 1),
    )


def _require_tile_size(settings: Config, vit: Vit) -> None:
    if settings.get_section("max_image_size").get_int("longest_edge", vit.side) != vit.side:
        settings.refuse("max_image_size", f"this model's tiles are {vit.side} pixels a side; set size instead")
