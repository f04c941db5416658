"""The packings of GPTQ and AWQ, which AutoRound uses too. Their tensors have a column for each row of the matrix."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.core.sizes import ceil_div
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import CodesByColumn, WeightTile, unpack_codes
from tonnage.runner.loader.packings.stored import TILE_PIECES, AffineModule, Expected
from tonnage.runner.loader.quantized_module import Words, covering
from tonnage.runner.loader.tensor_files import batches

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight adjacent rows lies


class Gptq(AffineModule):
    """Codes are [word, row], scales [group, row], and zero points [group, row] with the rows packed into words."""

    codes_name, groups_name, order_setting = "qweight", "g_idx", "desc_act to true"
    zeros_advice = "set sym to false there, or correct checkpoint_format"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, some in batches(words, 4 * len(rows), TILE_PIECES):
            data = self._read("qweight", some, rows, self.rows, buffer)
            yield WeightTile("codes", 0, first, data.view(np.uint32).T)

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, some in batches(groups, 4 * len(rows)):
            scales = self._read_scales("scales", some, rows, self.rows, buffer)
            words = self._read("qzeros", some, covering(rows, self.word_codes), self._row_words, buffer)
            zeros = self._zeros(words.view(np.uint32))[:, rows.start % self.word_codes :][:, : len(rows)]
            if not self.format.zero_points and (zeros != self.middle).any():
                self._refuse(
                    "qzeros", f"holds zero points that are not the middle, against the settings: {self.zeros_advice}"
                )
            yield WeightTile("scales", 0, first, scales.T)
            if self.format.zero_points:
                yield WeightTile("zeros", 0, first, zeros.astype(np.float32).T)

    @property
    def _row_words(self) -> int:
        return ceil_div(self.rows, self.word_codes)

    @property
    def _codes_shape(self) -> tuple[int, int]:
        return self.columns // self.word_codes, self.rows

    def _tensors(self) -> Iterator[Expected]:
        yield Expected("qweight", ("I32",), self._codes_shape)
        yield Expected("qzeros", ("I32",), (self.groups, self._row_words))
        yield Expected("scales", FLOAT_TYPES, (self.groups, self.rows))

    def _zeros(self, words: Words) -> NDArray[np.uint8]:
        if self.format.packing == "gptq":  # each is saved less one, and a 0 borrows from its neighbour
            words = words + np.uint32(0x11111111 if self.format.bits == 4 else 0x01010101)
        return unpack_codes(words, self.format.bits)


class Awq(Gptq):
    """Codes are [column, row]. They and the zero points have eight rows in a word, out of order."""

    zeros_advice = "set zero_point to true there"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        octets = covering(rows, 8)
        for first, some in batches(words, 4 * len(rows), TILE_PIECES):
            columns = range(8 * some.start, 8 * some.stop)
            data = self._read("qweight", columns, octets, self._row_words, buffer)
            yield WeightTile(
                "codes", 0, first, CodesByColumn(data.view(np.uint32), _AWQ_PLACES, rows.start % 8, len(rows))
            )

    @property
    def _codes_shape(self) -> tuple[int, int]:
        return self.columns, self._row_words

    def _zeros(self, words: Words) -> NDArray[np.uint8]:
        return unpack_codes(CodesByColumn(words, _AWQ_PLACES, 0, 8 * words.shape[1]), 4).T
