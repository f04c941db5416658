"""The memory of a vision tower, on each rank of the first stage. It does not depend on how many images there are."""

import math
from typing import NamedTuple

from tonnage.core.options import DeviceKind
from tonnage.core.sizes import MIB
from tonnage.planner.memory.allowances import TRANSFORMERS_BYTES
from tonnage.spec.image_tower import ImageTower, Size, max_file_bytes
from tonnage.spec.model import ModelSpec
from tonnage.spec.weights.tensors import FLOAT_BYTES

OPEN_IMAGES = 2  # whose tiles are kept between chunks; or more, if they are smaller than the largest
HANDED_ROWS = 256  # that the encoder hands to a step at a time
_WAITING_BYTES = 384 * MIB

# Allowances, each above the peaks that were measured on a CPU.
_DECODING_BYTES_PER_PIXEL = 13  # three copies of four bytes, for the worst kinds of file
_DECODER_BYTES = 32 * MIB  # Pillow, its codecs, and what the heap keeps
_CUTTING_BYTES_PER_PIXEL = 24  # of the scaled image
_PRODUCT_BYTES = 32 * MIB  # a piece of a matrix in fp32, and the workspaces of the libraries that multiply
_PRODUCT_THREAD_BYTES = 4 * MIB


class TowerBytes(NamedTuple):
    """A vision tower's bytes, by where they lie."""

    items: dict[str, int]  # on the device
    behind_gpu: int  # on its host
    waiting: int  # more in the reserve, where images wait as files


def tower_bytes(spec: ModelSpec, device: DeviceKind, threads: int, torch_bytes: int, files: int) -> TowerBytes:
    """`torch_bytes` is 0 if the rank imports torch anyway. It holds copies of the files of this many steps."""
    if not (tower := spec.tower):
        return TowerBytes({}, 0, 0)
    value_bytes = FLOAT_BYTES[spec.dtype]
    weights = tower.parameters * value_bytes
    host = (
        torch_bytes
        + TRANSFORMERS_BYTES
        + decoding_bytes(tower)
        + pixel_bytes(tower, 4 if device == "cpu" else value_bytes)
    )
    host += files * max_file_bytes(tower.max_pixels)
    if device == "cuda":
        return TowerBytes({"image_tower": weights, "image_work": tile_bytes(tower, value_bytes)}, host, _WAITING_BYTES)
    work = host + tile_bytes(tower, 4) + threads * _PRODUCT_THREAD_BYTES
    weights += (4 - value_bytes) * tower.fp32_parameters
    return TowerBytes({"image_tower": weights, "image_work": work}, 0, _WAITING_BYTES)


def decoding_bytes(tower: ImageTower | None) -> int:
    """In each process that decodes: those ranks, and the one that takes requests in."""
    return _DECODER_BYTES + _DECODING_BYTES_PER_PIXEL * tower.max_pixels if tower else 0


def pixel_bytes(tower: ImageTower, value_bytes: int) -> int:
    """Cutting one image, the open images' tiles and rows, and the rows that a step is handed, with their copies."""
    pixels = max(tower.max_tiles * tower.tile_rows * tower.row_side**2, math.prod(tower.scaled(Size(1, 1))))
    kept_rows = OPEN_IMAGES * tower.open_tiles * tower.tile_rows
    row_bytes = (value_bytes * kept_rows + 4 * 4 * HANDED_ROWS) * (1 + tower.deepstack_layers) * tower.hidden
    return (_CUTTING_BYTES_PER_PIXEL + 4 * OPEN_IMAGES) * pixels + row_bytes


def tile_bytes(tower: ImageTower, value_bytes: int) -> int:
    """The activations of one tile, computed in values of this size."""
    return tower.activation_bytes(value_bytes) + _PRODUCT_BYTES
