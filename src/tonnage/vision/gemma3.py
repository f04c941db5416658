"""Gemma 3's tower: SigLIP, the mean of each square of patches, a norm and one GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn import functional
from transformers import SiglipVisionConfig, SiglipVisionModel

from tonnage.models.families.gemma3 import Gemma3Tower
from tonnage.spec.image_tower import Size
from tonnage.vision.network import Network, Tile, blockwise_attention, scaled_tile, squares, vit_config


class Gemma3Network(Network):
    """Gemma 3's image encoder and projector."""

    tower: Gemma3Tower

    def __init__(self, tower: Gemma3Tower) -> None:
        super().__init__()
        self.tower = tower
        settings: dict[str, Any] = {**vit_config(tower.vit), "vision_use_head": False}
        self.vision_tower = SiglipVisionModel(SiglipVisionConfig(**settings))
        self.mm_soft_emb_norm = torch.nn.RMSNorm(tower.vit.width, tower.vit.eps)
        self.mm_input_projection_weight = torch.nn.Parameter(torch.empty(tower.vit.width, tower.hidden))

    def stored_name(self, name: str) -> str:
        return name if name.startswith("vision_tower.") else f"multi_modal_projector.{name}"

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        """The whole image, then its crops."""
        size = Size(*picture.size)
        side, resample = self.tower.scaled(size), self.tower.resample
        crops = (scaled_tile(picture.crop(box), side, resample) for box in self.tower.crops(size))
        return [scaled_tile(picture, side, resample), *crops]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        vit = self.tower.vit
        with blockwise_attention():
            features = self.vision_tower(pixels).last_hidden_state[0]
        pooled = squares(features, vit.side // vit.patch, self.tower.merge).float().mean(1)
        normed = functional.rms_norm(pooled, (vit.width,), 1 + self.mm_soft_emb_norm.weight.float(), vit.eps)
        return normed.to(pixels.dtype) @ self.mm_input_projection_weight
