"""The packings of integers and FP8 that keep a weight's own shape: those of compressed-tensors, FP8 and ModelOpt."""

from collections.abc import Iterator

import numpy as np

from tonnage.core.files.safetensors_header import FLOAT_TYPES, VALUE_BYTES
from tonnage.core.sizes import ceil_div
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import WeightTile, unpack_codes
from tonnage.runner.loader.packings.stored import TILE_PIECES, AffineModule, Expected
from tonnage.runner.loader.quantized_module import Floats, covering
from tonnage.runner.loader.tensor_files import batches
from tonnage.spec.weights.formats import E8M0, decode


class Unpacked(AffineModule):
    """A signed byte or an FP8 value for each weight. Scales and zero points are [block of rows, group]."""

    codes_name, groups_name, order_setting = "weight", "weight_g_idx", "actorder to group"
    scale_types: tuple[str, ...] = tuple(FLOAT_TYPES)

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, some in batches(rows, 4 * len(words), TILE_PIECES):
            data = self._read("weight", some, range(4 * words.start, 4 * words.stop), self.columns, buffer)
            if self.format.number == "int8":
                data ^= 0x80
            yield WeightTile("codes", first, 0, data.view(np.uint32))

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, some in batches(rows, 4 * len(groups)):
            blocks = covering(some, self._block_rows)
            scales = self._by_row(self._read_scales(self._scales_name, blocks, groups, self.groups, buffer), some)
            yield WeightTile("scales", first, 0, scales)
            if self.format.zero_points:
                yield WeightTile("zeros", first, 0, self._zeros(some, groups, buffer))

    @property
    def _block_rows(self) -> int:
        return self.format.block_rows or self.rows

    @property
    def _scales_shape(self) -> tuple[int, int]:
        return ceil_div(self.rows, self._block_rows), self.groups

    @property
    def _scales_name(self) -> str:
        """Both multiply the codes, whatever the second name suggests."""
        return "weight_scale_inv" if f"{self.name}.weight_scale_inv" in self.files.tensors else "weight_scale"

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("weight", ("F8_E4M3" if self.format.number == "fp8" else "I8",), (self.rows, self.columns))
        yield Expected(self._scales_name, self.scale_types, self._scales_shape)
        yield self._zeros_tensor()

    def _zeros_tensor(self) -> Expected:
        if self.format.zero_points:
            return Expected("weight_zero_point", ("I8",), self._scales_shape)
        return Expected("weight_zero_point", VALUE_BYTES, self._scales_shape, "zeros")

    def _zeros(self, rows: range, groups: range, buffer: HostBytes) -> Floats:
        signed = self._read("weight_zero_point", covering(rows, self._block_rows), groups, self.groups, buffer)
        return self._by_row(signed.view(np.int8).astype(np.float32) + np.float32(self.middle), rows)

    def _by_row(self, by_block: Floats, rows: range) -> Floats:
        size = self._block_rows
        return by_block if size == 1 else by_block[np.arange(rows.start, rows.stop) // size - rows.start // size]


class PackQuantized(Unpacked):
    """Codes are [row, word]. Where each row has its own zero points, they are packed into words down the rows."""

    codes_name = "weight_packed"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, some in batches(rows, 4 * len(words), TILE_PIECES):
            data = self._read("weight_packed", some, words, self.columns // self.word_codes, buffer)
            yield WeightTile("codes", first, 0, data.view(np.uint32))

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("weight_packed", ("I32",), (self.rows, self.columns // self.word_codes))
        yield Expected(self._scales_name, FLOAT_TYPES, self._scales_shape)
        yield Expected("weight_shape", ("I32", "I64"), (2,), "optional")
        if self.format.zero_points and self.format.block_rows == 1:
            yield Expected("weight_zero_point", ("I32",), (ceil_div(self.rows, self.word_codes), self.groups))
        else:
            yield self._zeros_tensor()

    def _zeros(self, rows: range, groups: range, buffer: HostBytes) -> Floats:
        if self.format.block_rows != 1:
            return super()._zeros(rows, groups, buffer)
        words = self._read("weight_zero_point", covering(rows, self.word_codes), groups, self.groups, buffer)
        zeros = unpack_codes(words.view(np.uint32).T, self.format.bits)
        return zeros[:, rows.start % self.word_codes :][:, : len(rows)].T.astype(np.float32)


class Mxfp8(Unpacked):
    """FP8, with a power of two (E8M0) as the scale of each 32 columns."""

    scale_types = ("U8", "F8_E8M0")

    def _read_floats(self, tensor: str, rows: range, columns: range, width: int, buffer: HostBytes) -> Floats:
        return decode(E8M0, self._read(tensor, rows, columns, width, buffer))
