"""SmolVLM's tower: SigLIP, and one GEMM for each square of patches."""

from collections.abc import Sequence

import torch
from PIL import Image
from transformers import Idefics3ImageProcessorPil, Idefics3VisionConfig, Idefics3VisionTransformer

from tonnage.models.families.smolvlm import SmolVlmTower
from tonnage.spec.image_tower import Size
from tonnage.vision.network import Network, Tile, squares, vit_config


class SmolVlmNetwork(Network):
    """SmolVLM's image encoder and connector."""

    tower: SmolVlmTower

    def __init__(self, tower: SmolVlmTower) -> None:
        super().__init__()
        self.tower = tower
        self.vision_model = Idefics3VisionTransformer(Idefics3VisionConfig(**vit_config(tower.vit)))
        self.proj = torch.nn.Linear(tower.vit.width * tower.merge**2, tower.hidden, bias=False)
        # It only cuts. It would copy a large image several times to scale it, and turn all tiles into floats at once.
        self._processor = Idefics3ImageProcessorPil(
            do_resize=False,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            do_image_splitting=tower.splits,
            max_image_size={"longest_edge": tower.vit.side},
            resample=tower.resample,
        )

    def stored_name(self, name: str) -> str:
        return f"model.connector.modality_projection.{name}" if name.startswith("proj.") else f"model.{name}"

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        scaled = picture.resize(self.tower.scaled(Size(*picture.size)), self.tower.resample)
        tiles: Sequence[Tile] = self._processor.preprocess(scaled)["pixel_values"][0]
        return tiles

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features, vit = self.vision_model(pixels).last_hidden_state[0], self.tower.vit
        rows: torch.Tensor = self.proj(squares(features, vit.side // vit.patch, self.tower.merge).flatten(1))
        return rows
