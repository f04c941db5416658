"""Mistral's tower: Pixtral on the whole image, a merger of neighbouring patches, and an MLP."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers import PixtralVisionConfig, PixtralVisionModel
from transformers.activations import ACT2FN

from tonnage.models.families.mistral3 import PixtralTower
from tonnage.spec.image_tower import PIECE_PATCHES, Size
from tonnage.vision.network import Network, Tile, blockwise_attention, scaled_tile, squares, vit_config

_HF_NAMES = {"^merging_layer": r"patch_merger.\g<0>", "^(?!vision_tower)": "multi_modal_projector."}
_MISTRAL_NAMES = {
    "^vision_tower": "vision_encoder",
    r"\.([qkvo])_proj": r".w\1",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "^norm": "pre_mm_projector_norm",
    "^merging_layer": r"patch_merger.\g<0>",
    "^linear_1": "vision_language_adapter.w_in",
    "^linear_2": "vision_language_adapter.w_out",
}


class PixtralNetwork(Network):
    """The Pixtral image encoder, with Mistral's patch merger and projector."""

    tower: PixtralTower

    def __init__(self, tower: PixtralTower) -> None:
        super().__init__()
        self.tower, width, unchanged = tower, tower.vit.width, torch.nn.Identity()
        rope: dict[str, Any] = {"rope_type": "axial", "rope_theta": tower.rope_theta}
        self.vision_tower = PixtralVisionModel(PixtralVisionConfig(**vit_config(tower.vit), rope_parameters=rope))
        self.norm = torch.nn.RMSNorm(width, tower.merger_eps) if tower.merger_eps else unchanged
        self.merging_layer = torch.nn.Linear(width * tower.merge**2, width, False) if tower.has_merger else unchanged
        self.linear_1 = torch.nn.Linear(width, tower.hidden, tower.projector_bias)
        self.activation = ACT2FN[tower.projector_activation]
        self.linear_2 = torch.nn.Linear(tower.hidden, tower.hidden, tower.projector_bias)

    def stored_name(self, name: str) -> str:
        for pattern, stored in (_MISTRAL_NAMES if self.tower.mistral_format else _HF_NAMES).items():
            name = re.sub(pattern, stored, name)
        return name

    def loaded(self) -> None:
        """Mistral's format turns neighbouring values as a pair; transformers pairs a head's two halves."""
        for name, weight in self.named_parameters() if self.tower.mistral_format else ():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                pairs = weight.view(self.tower.vit.heads, -1, 2, weight.shape[1])
                weight.copy_(pairs.transpose(1, 2).clone(memory_format=torch.contiguous_format).view_as(weight))

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        return [scaled_tile(picture, self.tower.scaled(Size(*picture.size)), Image.Resampling.BICUBIC)]

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        across = pixels.shape[-1] // self.tower.vit.patch
        merged = self.merging_layer(squares(self.norm(self._features(pixels)), across, self.tower.merge).mT.flatten(1))
        rows = merged.new_empty(len(merged), self.tower.hidden)
        for some, into in zip(torch.split(merged, PIECE_PATCHES), torch.split(rows, PIECE_PATCHES), strict=True):
            into.copy_(self.linear_2(self.activation(self.linear_1(some))))
        return rows  # type: ignore[no-any-return]

    def _features(self, pixels: torch.Tensor) -> torch.Tensor:
        """The library's own pass builds a mask of patches x patches, which one image has no use for."""
        model: Any = self.vision_tower
        lines, across = (side // self.tower.vit.patch for side in pixels.shape[2:])
        hidden: torch.Tensor = model.ln_pre(model.patch_conv(pixels).flatten(2).mT.contiguous())
        places = torch.cartesian_prod(torch.arange(lines), torch.arange(across)).to(pixels.device)
        turns = model.rotary_emb(hidden, places)
        for layer in model.transformer.layers:
            with blockwise_attention():
                hidden += layer.attention(layer.attention_norm(hidden), position_embeddings=turns)[0]
            for some in torch.split(hidden, PIECE_PATCHES, dim=1):
                some += layer.feed_forward(layer.ffn_norm(some))
        return hidden[0]
