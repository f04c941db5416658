"""The memory of a vision tower, on each rank of the first stage. It does not depend on how many images there are."""

import math
from typing import NamedTuple

from tonnage.core.sizes import MIB
from tonnage.models.families.mistral3 import PixtralTower
from tonnage.planner.memory.allowances import TRANSFORMERS_BYTES
from tonnage.spec.image_tower import ImageTower, Size, max_file_bytes
from tonnage.spec.model import ModelSpec
from tonnage.spec.weights import FLOAT_BYTES

OPEN_IMAGES = 2  # whose tiles are kept between chunks
HANDED_ROWS = 256  # that the encoder hands to a step at a time
MLP_ROWS = 1024  # that pass through an MLP of Pixtral's at a time, as its tile is a whole image
_WAITING_BYTES = 384 * MIB

# Allowances, each above the peaks that were measured on a CPU.
_DECODING_BYTES_PER_PIXEL = 13  # three copies of four bytes, for the worst kinds of file
_DECODER_BYTES = 32 * MIB  # Pillow, its codecs, and what the heap keeps
_CUTTING_BYTES_PER_PIXEL = 24  # of the scaled image
_ATTENTION_COPIES, _MLP_COPIES = 16, 6  # of a layer's input, and of its MLP's inner values
_PRODUCT_BYTES = 32 * MIB  # a piece of a matrix in fp32, and the workspaces of the libraries that multiply
_PRODUCT_THREAD_BYTES = 4 * MIB


class TowerBytes(NamedTuple):
    """A vision tower's bytes, by where they lie."""

    items: dict[str, int]  # on the device
    behind_gpu: int  # on its host
    waiting: int  # more in the reserve, where images wait as files


def tower_bytes(spec: ModelSpec, on_gpu: bool, threads: int, torch_bytes: int, files: int) -> TowerBytes:
    """`torch_bytes` is 0 if the rank imports torch anyway. It holds copies of the files of this many steps."""
    if not (tower := spec.tower):
        return TowerBytes({}, 0, 0)
    vit, value_bytes = tower.vit, FLOAT_BYTES[spec.dtype]
    weights = spec.tower_parameters * value_bytes
    host = torch_bytes + TRANSFORMERS_BYTES + decoding_bytes(tower) + pixel_bytes(tower)
    host += files * max_file_bytes(tower.max_pixels)
    if on_gpu:
        return TowerBytes({"image_tower": weights, "image_work": tile_bytes(tower, value_bytes)}, host, _WAITING_BYTES)
    # A CPU keeps the patches' filters, the norms and the biases in fp32.
    widened = vit.width * (3 * vit.patch**2 + 16) + vit.layers * (9 * vit.width + vit.inner) + 2 * tower.hidden
    work = host + tile_bytes(tower, 4) + threads * _PRODUCT_THREAD_BYTES
    return TowerBytes({"image_tower": weights + (4 - value_bytes) * widened, "image_work": work}, 0, _WAITING_BYTES)


def decoding_bytes(tower: ImageTower | None) -> int:
    """In each process that decodes: those ranks, and the one that takes requests in."""
    return _DECODER_BYTES + _DECODING_BYTES_PER_PIXEL * tower.max_pixels if tower else 0


def pixel_bytes(tower: ImageTower) -> int:
    """Cutting one image, the open images' tiles and rows, and the rows that a chunk is handed."""
    pixels = max(tower.max_tiles * tower.vit.side**2, math.prod(tower.scaled(Size(1, 1))))
    rows = (OPEN_IMAGES * tower.open_tiles + tower.max_tiles + 1) * tower.tile_rows
    return (_CUTTING_BYTES_PER_PIXEL + 4 * OPEN_IMAGES) * pixels + 4 * rows * tower.hidden


def tile_bytes(tower: ImageTower, value_bytes: int) -> int:
    """The activations of one tile, computed in values of this size."""
    vit = tower.vit
    mlp_rows = min(vit.patches, MLP_ROWS) if isinstance(tower, PixtralTower) else vit.patches
    values = _ATTENTION_COPIES * vit.patches * vit.width + _MLP_COPIES * mlp_rows * vit.inner
    return value_bytes * values + 4 * (2 * 3 * vit.side**2 + tower.tile_rows * tower.hidden) + _PRODUCT_BYTES
