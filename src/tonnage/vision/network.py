"""The base class of the vision towers, and what they have in common."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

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
        """[row, value]. With deepstack, a row's further vectors follow its embedding."""
        rows: torch.Tensor = self(self.normalized(tiles[index])[None])
        return rows

    @property
    def like(self) -> torch.Tensor:
        """A tensor on the network's device, of the type in which it computes."""
        return next(parameter for parameter in self.parameters() if parameter.ndim == 1)

    def normalized(self, levels: Tile) -> torch.Tensor:
        """The network's input, from [..., colour, y, x]."""
        like = self.like
        mean, std = (
            torch.tensor(each, device=like.device)[:, None, None] for each in (self.tower.mean, self.tower.std)
        )
        return torch.tensor(levels, device=like.device).float().div_(255).sub_(mean).div_(std).to(like.dtype)


def scaled_tile(picture: Image.Image, size: Size, resample: int) -> Tile:
    return np.asarray(picture.resize(size, resample)).transpose(2, 0, 1)


def blockwise_attention() -> AbstractContextManager[None]:
    """Allows only the attention kernels that never hold all the scores, which take GiBs for a large image."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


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
