"""The packings of MXFP4 and NVFP4. All have codes of [row, byte], with the even column low, and a byte for a scale."""

from collections.abc import Iterator

import numpy as np

from tonnage.core.files.safetensors_header import FLOAT_TYPES, VALUE_BYTES
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import WeightTile
from tonnage.runner.loader.packings.stored import TILE_PIECES, Expected, StoredModule
from tonnage.runner.loader.tensor_files import batches
from tonnage.spec.weights.formats import E4M3, E8M0, Nvfp4

# The largest codes that are taken as scales. Beyond lie NaN and negative values, or weights that overflow fp16.
_LARGEST_E4M3, LARGEST_E8M0 = 0x7E, 127 + 13


class Fp4Packed(StoredModule):
    """As compressed-tensors saves them, and as gpt-oss's `_blocks` and `_scales` are presented."""

    codes_name, global_name = "weight_packed", "weight_global_scale"
    divides = True  # by the global scale

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, some in batches(rows, 4 * len(words), TILE_PIECES):
            data = self._read(self.codes_name, some, range(4 * words.start, 4 * words.stop), self.columns // 2, buffer)
            yield WeightTile("codes", first, 0, data.view(np.uint32))

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        values, limit = (E4M3, _LARGEST_E4M3) if self._is_nvfp4 else (E8M0, LARGEST_E8M0)
        for first, some in batches(rows, len(groups)):
            scales = self._read("weight_scale", some, groups, self.groups, buffer)
            if (largest := scales.max()) > limit:
                self._refuse("weight_scale", f"holds a scale of {values[largest]:g}, outside 0 to {values[limit]:g}")
            yield WeightTile("scales", first, 0, scales)
        if self._is_nvfp4:
            yield WeightTile("row_scales", 0, 0, np.full((len(rows), 1), self._global_scale(buffer), np.float32))

    @property
    def _is_nvfp4(self) -> bool:
        return isinstance(self.format, Nvfp4)

    def _tensors(self) -> Iterator[Expected]:
        yield Expected(self.codes_name, ("U8",), (self.rows, self.columns // 2))
        yield Expected("weight_scale", ("F8_E4M3",) if self._is_nvfp4 else ("U8", "F8_E8M0"), (self.rows, self.groups))
        yield Expected("weight_zero_point", VALUE_BYTES, (self.rows, self.groups), "zeros")
        yield Expected("weight_shape", ("I32", "I64"), (2,), "optional")
        if self._is_nvfp4:
            yield Expected(self.global_name, FLOAT_TYPES, ())

    def _global_scale(self, buffer: HostBytes) -> float:
        stored = float(self._read_floats(self.global_name, range(1), range(1), 1, buffer)[0, 0])
        scale = 1 / stored if self.divides and stored else stored
        if not 0 <= scale < 1e30 or (self.divides and not stored):
            self._refuse(self.global_name, f"is {stored:g}, which is no scale")
        return scale


class Fp4ModelOpt(Fp4Packed):
    """As NVIDIA's ModelOpt saves them."""

    codes_name, global_name = "weight", "weight_scale_2"
    divides = False
