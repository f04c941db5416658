"""The tower of Qwen3-VL and Qwen3.5: a ViT on the whole image, and an MLP for each square of patches.

A 16-megapixel photo has 65,536 patches. So this runs transformers' modules on a piece of them at a time, and holds only
the hidden states and one layer's keys and values whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn import functional
from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

from tonnage.models.families.qwen3_vl import QwenTower
from tonnage.spec.image_tower import PIECE_PATCHES, Size
from tonnage.vision.network import Network, Tile, blockwise_attention, scaled_tile, squares


class QwenNetwork(Network):
    """Qwen's image encoder and its mergers. Patches are in the order of the rows that they merge into."""

    tower: QwenTower

    def __init__(self, tower: QwenTower) -> None:
        super().__init__()
        self.tower, vit = tower, tower.vit
        settings: dict[str, Any] = {
            "depth": vit.layers,
            "hidden_size": vit.width,
            "intermediate_size": vit.inner,
            "hidden_act": vit.activation,
            "num_heads": vit.heads,
            "patch_size": vit.patch,
            "spatial_merge_size": tower.merge,
            "temporal_patch_size": tower.frames,
            "out_hidden_size": tower.hidden,
            "num_position_embeddings": vit.patches,
            "deepstack_visual_indexes": list(tower.deepstack_blocks),
            "rope_parameters": {"rope_type": "axial", "rope_theta": tower.rope_theta},
        }
        self.visual: Any = Qwen3VLVisionModel(Qwen3VLVisionConfig(**settings))

    def stored_name(self, name: str) -> str:
        return f"model.{name}"

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        return [scaled_tile(picture, self.tower.scaled(Size(*picture.size)), self.tower.resample)]

    def encode(self, tiles: Sequence[Tile], index: int) -> torch.Tensor:
        tower, visual, like, tile = self.tower, self.visual, self.like, tiles[index]
        places, square = _places(tile, tower).to(like.device), tower.merge**2
        length = PIECE_PATCHES // square * square
        pieces = [slice(start, start + length) for start in range(0, len(places), length)]
        hidden = like.new_empty(len(places), tower.vit.width)
        self._embed(hidden, tile, places, pieces)
        rows = torch.empty(len(places) // square, 1 + tower.deepstack_layers, tower.hidden, dtype=like.dtype)

        def merge(merger: torch.nn.Module, vector: int) -> None:
            for piece in pieces:
                rows[piece.start // square : piece.stop // square, vector] = merger(hidden[piece])

        keys, values = like.new_empty(2, tower.vit.heads, len(places), tower.vit.width // tower.vit.heads)
        for number, block in enumerate(visual.blocks):
            for piece in pieces:
                normed = block.norm1(hidden[piece])
                keys[:, piece] = self._rotated(self._heads(block, normed, 1), places[piece]).transpose(0, 1)
                values[:, piece] = self._heads(block, normed, 2).transpose(0, 1)
            for piece in pieces:
                x = hidden[piece]
                queries = self._rotated(self._heads(block, block.norm1(x), 0), places[piece]).transpose(0, 1)
                with blockwise_attention():
                    attended = functional.scaled_dot_product_attention(queries[None], keys[None], values[None])
                x += block.attn.proj(attended[0].transpose(0, 1).flatten(1))
                x += block.mlp(block.norm2(x))
            if number in tower.deepstack_blocks:
                tap = tower.deepstack_blocks.index(number)
                merge(visual.deepstack_merger_list[tap], 1 + tap)
        merge(visual.merger, 0)
        return rows.flatten(1)

    def _embed(self, hidden: torch.Tensor, tile: Tile, places: torch.Tensor, pieces: list[slice]) -> None:
        """Each patch's projection, plus the table of positions, which is stretched over the image."""
        patch, projection = self.tower.vit.patch, self.visual.patch_embed.proj
        lines, columns, side = tile.shape[1] // patch, tile.shape[2] // patch, self.tower.vit.side // patch
        patches = tile.reshape(3, lines, patch, columns, patch).transpose(1, 3, 0, 2, 4)
        table = self.visual.pos_embed.weight.float().T.reshape(1, -1, side, side)
        last = torch.tensor([max(1, lines - 1), max(1, columns - 1)], device=hidden.device)
        for piece in pieces:
            line, column = places[piece].cpu().numpy().T
            frames = self.normalized(patches[line, column])[:, :, None].expand(-1, -1, self.tower.frames, -1, -1)
            hidden[piece] = functional.linear(frames.flatten(1), projection.weight.flatten(1), projection.bias)
            points = (2 * places[piece] / last - 1).flip(1)[None, None]
            hidden[piece] += functional.grid_sample(table, points, padding_mode="border", align_corners=True)[0, :, 0].T

    def _heads(self, block: Any, normed: torch.Tensor, part: int) -> torch.Tensor:
        """[patch, head, value] of the queries (part 0), the keys or the values."""
        weight, bias = (each.chunk(3)[part].to(normed.dtype) for each in (block.attn.qkv.weight, block.attn.qkv.bias))
        return functional.linear(normed, weight, bias).view(len(normed), self.tower.vit.heads, -1)

    def _rotated(self, heads: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return apply_rotary_pos_emb_vision(heads, heads[:, :0], *self.visual.rotary_emb(heads, places))[0]


def _places(tile: Tile, tower: QwenTower) -> torch.Tensor:
    """[patch, (line, column)]"""
    lines, columns = (side // tower.vit.patch for side in tile.shape[1:])
    return squares(torch.cartesian_prod(torch.arange(lines), torch.arange(columns)), columns, tower.merge).flatten(0, 1)
