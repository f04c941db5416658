"""The base class of the vision towers, and what they have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from tonnage.spec.image_tower import ImageTower, Size, Vit

Tile = NDArray[Any]  # [colour, y, x], from 0 to 255
Indices = NDArray[np.int64]


class Network(torch.nn.Module):
    """A vision tower with its projector.

    Its `forward` takes one normalized tile, as a batch, and gives the tile's rows.
    """

    tower: ImageTower

    def stored_name(self, name: str) -> str:
        """What the checkpoint calls a parameter."""
        raise NotImplementedError

    def loaded(self) -> None:
        """Called once, when the parameters have their values."""

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        raise NotImplementedError

    def order(self, size: Size) -> tuple[Indices, Indices]:
        """For each row of an image, its tile and its place among that tile's rows."""
        rows = sum(piece for piece in self.tower.prompt_replacement(size) if isinstance(piece, int))
        return np.divmod(np.arange(rows), self.tower.tile_rows)

    def encode(self, tiles: Sequence[Tile], index: int) -> torch.Tensor:
        like = next(each for each in self.modules() if isinstance(each, torch.nn.Conv2d)).weight
        mean, std = (
            torch.tensor(each, device=like.device)[:, None, None] for each in (self.tower.mean, self.tower.std)
        )
        pixels = torch.tensor(tiles[index], device=like.device).float().div_(255).sub_(mean).div_(std)
        rows: torch.Tensor = self(pixels.to(like.dtype)[None])
        return rows


def vit_config(vit: Vit) -> dict[str, Any]:
    return {
        "hidden_size": vit.width,
        "intermediate_size": vit.inner,
        "num_hidden_layers": vit.layers,
        "num_attention_heads": vit.heads,
        "patch_size": vit.patch,
        "image_size": vit.side,
        "hidden_act": vit.activation,
        "layer_norm_eps": vit.eps,
        "attn_implementation": "sdpa",
    }


def squares(features: torch.Tensor, across: int, merge: int) -> torch.Tensor:
    """From [patch, feature], `across` patches to a line, to [square, patch of the square, feature]."""
    grid = features.reshape(-1, merge, across // merge, merge, features.shape[-1])
    return grid.transpose(1, 2).reshape(-1, merge**2, features.shape[-1])
