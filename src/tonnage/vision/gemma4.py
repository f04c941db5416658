"""Gemma 4's tower, and the unified model's embedder of patches. Each ends in a norm without weights and one GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn import functional
from transformers import Gemma4VisionConfig, Gemma4VisionModel

from tonnage.models.families.gemma4_vision import Gemma4Embedder, Gemma4Images, Gemma4Tower
from tonnage.spec.image_tower import Size
from tonnage.vision.network import Network, Tile, blockwise_attention, scaled_tile, squares

_WIDENED_ROWS = 128  # of a matrix, that are in fp32 at a time


class _Gemma4Base(Network):
    """The cutting of an image into patches, and the projection of its features."""

    tower: Gemma4Images

    def __init__(self, tower: Gemma4Images) -> None:
        super().__init__()
        self.tower = tower
        self.embedding_projection = torch.nn.Linear(tower.vit.width, tower.hidden, bias=False)

    def cut(self, picture: Image.Image) -> Sequence[Tile]:
        return [scaled_tile(picture, self.tower.scaled(Size(*picture.size)), self.tower.resample)]

    def _patches(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Line by line: each patch's values in the order (y, x, colour), and its column and line."""
        patch = self.tower.vit.patch
        lines, columns = (side // patch for side in pixels.shape[2:])
        values = pixels.reshape(3, lines, patch, columns, patch).permute(1, 3, 2, 4, 0).reshape(lines * columns, -1)
        return values, torch.cartesian_prod(torch.arange(lines), torch.arange(columns)).flip(1).to(pixels.device)

    def _projected(self, features: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(features.float(), (self.tower.vit.width,), eps=self.tower.vit.eps)
        rows: torch.Tensor = self.embedding_projection(normed.to(self.like.dtype))
        return rows


class Gemma4Network(_Gemma4Base):
    """Gemma 4's image encoder and projector."""

    tower: Gemma4Tower

    def __init__(self, tower: Gemma4Tower) -> None:
        super().__init__(tower)
        vit = tower.vit
        settings: dict[str, Any] = {
            "hidden_size": vit.width,
            "intermediate_size": vit.inner,
            "num_hidden_layers": vit.layers,
            "num_attention_heads": vit.heads,
            "num_key_value_heads": tower.kv_heads,
            "head_dim": tower.head_dim,
            "hidden_activation": vit.activation,
            "rms_norm_eps": vit.eps,
            "patch_size": vit.patch,
            "position_embedding_size": vit.side // vit.patch,
            "use_clipped_linears": tower.clips,
            "standardize": tower.standardizes,
            "rope_parameters": {"rope_type": "axial", "rope_theta": tower.rope_theta},
            "attn_implementation": "sdpa",
        }
        self.vision_tower: Any = Gemma4VisionModel(Gemma4VisionConfig(**settings))
        # The checkpoint holds some of its buffers, and only parameters are loaded.
        for name in self.vision_tower.state_dict().keys() & dict(self.vision_tower.named_buffers()):
            path, _, key = name.rpartition(".")
            module = self.vision_tower.get_submodule(path)
            setattr(module, key, torch.nn.Parameter(module.get_buffer(key)))

    def stored_name(self, name: str) -> str:
        return name if name.startswith("vision_tower.") else f"embed_vision.{name}"

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """The library's own pass pads the patches and masks them, in a matrix of patches x patches."""
        tower, model = self.tower, self.vision_tower
        patches, places = self._patches(pixels)
        by_column, by_line = model.patch_embedder.position_embedding_table
        hidden = model.patch_embedder.input_proj(2 * (patches - 0.5)) + (
            by_column[places[:, 0]] + by_line[places[:, 1]]
        )
        hidden, places = hidden[None], places[None]
        cos_sin = model.encoder.rotary_emb(hidden, places)
        with blockwise_attention():
            for layer in model.encoder.layers:
                hidden = layer(hidden, position_embeddings=cos_sin, position_ids=places)
        pooled = squares(hidden[0], pixels.shape[-1] // tower.vit.patch, tower.merge).float().mean(1)
        pooled *= tower.vit.width**0.5
        return self._projected((pooled - model.std_bias) * model.std_scale if tower.standardizes else pooled)


class Gemma4EmbedderNetwork(_Gemma4Base):
    """The unified model's embedder of patches, and its projector."""

    def __init__(self, tower: Gemma4Embedder) -> None:
        super().__init__(tower)
        vit = tower.vit
        self.patch_ln1 = torch.nn.LayerNorm(3 * vit.patch**2)
        self.patch_dense = torch.nn.Linear(3 * vit.patch**2, vit.width)
        self.patch_ln2 = torch.nn.LayerNorm(vit.width)
        self.pos_embedding = torch.nn.Parameter(torch.empty(vit.side // vit.patch, 2, vit.width))
        self.pos_norm = torch.nn.LayerNorm(vit.width)

    def stored_name(self, name: str) -> str:
        return f"embed_vision.{name}" if name.startswith("embedding_projection.") else f"vision_embedder.{name}"

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patches, places = self._patches(pixels)
        positions = self.pos_embedding[places[:, 0], 0] + self.pos_embedding[places[:, 1], 1]
        return self._projected(self.pos_norm(self._embedded(self.patch_ln1(patches)) + positions))

    def _embedded(self, patches: torch.Tensor) -> torch.Tensor:
        """The GEMM's outputs overflow fp16 with the published weights, so they are in fp32 until they are normed."""
        dense, norm, wide = self.patch_dense, self.patch_ln2, patches.float()
        pieces = [functional.linear(wide, rows.float()) for rows in torch.split(dense.weight, _WIDENED_ROWS)]
        outputs = torch.cat(pieces, dim=1).add_(dense.bias)
        normed = functional.layer_norm(outputs, norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)
        return normed.to(patches.dtype)
