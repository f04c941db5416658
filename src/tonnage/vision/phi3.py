"""Phi-3-vision's tower: CLIP on the crops of its HD transform, and an MLP for each square of patches."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from transformers import CLIPVisionConfig, CLIPVisionModel

from tonnage.models.families.phi3 import Phi3Tower
from tonnage.spec.image_tower import Size
from tonnage.vision.network import Indices, Network, Tile, squares, vit_config

_SEPARATORS = -1  # in place of a tile's index
_LINE_END, _VIEW_END = 0, 1


class Phi3Network(Network):
    """Phi-3-vision's image encoder and projector."""

    tower: Phi3Tower

    def __init__(self, tower: Phi3Tower) -> None:
        super().__init__()
        self.tower, merged = tower, tower.vit.width * tower.merge**2
        self.img_processor = CLIPVisionModel(CLIPVisionConfig(**vit_config(tower.vit)))
        self.sub_GN = torch.nn.Parameter(torch.empty(1, 1, 1, merged))
        self.glb_GN = torch.nn.Parameter(torch.empty(1, 1, merged))
        self.img_projection = torch.nn.Sequential(
            torch.nn.Linear(merged, tower.hidden), torch.nn.GELU(), torch.nn.Linear(tower.hidden, tower.hidden)
        )

    def stored_name(self, name: str) -> str:
        return "model.vision_embed_tokens." + name.replace("img_processor.", "img_processor.vision_model.")

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        """The crops line by line, then the view of the whole."""
        size, side = Size(*picture.size), self.tower.vit.side
        grid, scaled = self.tower.grid(size), self.tower.scaled(size)
        if size.width < size.height:  # the model's processor turns it first, and the order of two passes shows
            picture = picture.resize((size.width, scaled.height), Image.Resampling.BILINEAR)
        page = Image.new("RGB", (grid.width * side, grid.height * side), "white")
        corner = ((page.width - scaled.width) // 2, (page.height - scaled.height) // 2)
        page.paste(picture.resize(scaled, Image.Resampling.BILINEAR), corner)
        pixels = np.asarray(page).transpose(2, 0, 1)
        whole = torch.nn.functional.interpolate(torch.tensor(pixels[None]).float(), (side, side), mode="bicubic")
        crops = (crop for band in np.split(pixels, grid.height, 1) for crop in np.split(band, grid.width, 2))
        return [*crops, whole[0].numpy()]

    def order(self, size: Size) -> tuple[Indices, Indices]:
        grid, across = self.tower.grid(size), math.isqrt(self.tower.tile_rows)
        crops, whole = _lines(grid, across, 0), _lines(Size(1, 1), across, grid.width * grid.height)
        tiles, places = np.hstack([crops, [[_SEPARATORS], [_VIEW_END]], whole])
        return tiles, places

    def encode(self, tiles: Sequence[Tile], index: int) -> torch.Tensor:
        if index != _SEPARATORS:
            return super().encode(tiles, index)
        rows: torch.Tensor = self.img_projection(torch.stack([self.sub_GN.flatten(), self.glb_GN.flatten()]))
        return rows

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features, vit = self.img_processor(pixels).last_hidden_state[0, 1:], self.tower.vit  # less the class token
        rows: torch.Tensor = self.img_projection(squares(features, vit.side // vit.patch, self.tower.merge).flatten(1))
        return rows


def _lines(grid: Size, across: int, first_tile: int) -> Indices:
    """The tiles and the places of one view's rows, with `across` rows to a tile's side."""
    y, x = np.indices((grid.height * across, grid.width * across + 1))
    rows = np.stack([first_tile + y // across * grid.width + x // across, y % across * across + x % across])
    rows[0, :, -1], rows[1, :, -1] = _SEPARATORS, _LINE_END
    return rows.reshape(2, -1)
