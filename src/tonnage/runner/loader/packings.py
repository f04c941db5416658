"""The GPTQ, AWQ, compressed-tensors and FP8 formats: the tensors of a quantized module, and how to read them."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import FLOAT_TYPES, VALUE_BYTES
from tonnage.core.sizes import ceil_div
from tonnage.kernels.interface import AwqCodes, HostBytes
from tonnage.runner.loader.quantized_module import (
    CodeTile,
    Floats,
    QuantizedModule,
    ScaleTile,
    Words,
    covering,
    unpack,
    unpack_awq,
)
from tonnage.runner.loader.tensor_files import TensorFiles, as_float32, batches
from tonnage.spec.weights import Packing

_LARGEST_SCALE = 255  # kernels keep 256 times a scale in fp16
_TILE_PIECES = 4  # codes stay in the buffer, and each tile makes the kernels' threads meet, so tiles are larger


class Expected(NamedTuple):
    """A tensor that a checkpoint should hold, with its allowed types and its shape."""

    name: str
    types: Collection[str]
    shape: tuple[int, ...]
    # `zeros` is optional too: some packers save it where it has no effect.
    presence: Literal["required", "optional", "zeros"] = "required"


@dataclass(frozen=True)
class StoredModule(QuantizedModule):
    """A `QuantizedModule` in a checkpoint's files. Each packing is a subclass."""

    files: TensorFiles

    codes_name: ClassVar[str]
    groups_name: ClassVar[str]
    order_setting: ClassVar[str]

    @property
    def is_present(self) -> bool:
        """Whether the checkpoint holds the module quantized."""
        codes = self.files.tensors.get(f"{self.name}.{self.codes_name}")
        return codes is not None and codes.dtype not in FLOAT_TYPES

    def expected(self) -> Iterator[Expected]:
        for tensor in self._tensors():
            yield Expected(f"{self.name}.{tensor.name}", *tensor[1:])
        presence: Literal["required", "optional"] = "required" if self.format.permuted else "optional"
        yield Expected(f"{self.name}.{self.groups_name}", ("I32", "I64"), (self.columns,), presence)

    def group_of_column(self) -> NDArray[np.int32]:
        adjacent = super().group_of_column()
        name = f"{self.name}.{self.groups_name}"
        tensor = self.files.tensors.get(name)
        if tensor is None:
            return adjacent
        stored = np.empty(self.columns, np.int32 if tensor.dtype == "I32" else np.int64)
        self.files.read(name, 0, stored.view(np.uint8))
        if np.array_equal(stored, adjacent):
            return adjacent
        if not np.array_equal(np.sort(stored), adjacent):
            self._refuse(
                self.groups_name, f"does not put {self.group_columns} columns in each group, as the settings say"
            )
        if not self.format.permuted:
            self._refuse(
                self.groups_name, f"reorders the columns, against the settings: set {self.order_setting} there"
            )
        return stored.astype(np.int32)

    @abstractmethod
    def _tensors(self) -> Iterator[Expected]:
        """Named from the module on."""

    def _read(self, tensor: str, rows: range, columns: range, width: int, buffer: HostBytes) -> HostBytes:
        """A rectangle of a tensor with `width` values in a row. If it fits the buffer, it is left there."""
        name = f"{self.name}.{tensor}"
        size = VALUE_BYTES[self.files.tensors[name].dtype]
        within = range(columns.start * size, columns.stop * size)
        whole = np.empty((0, 0), np.uint8)
        for first, piece in self.files.read_rows(name, rows, within, width * size, buffer):
            if len(piece) == len(rows):
                return piece
            if first == 0:
                whole = np.empty((len(rows), len(within)), np.uint8)
            whole[first : first + len(piece)] = piece
        return whole

    def _read_scales(self, tensor: str, rows: range, columns: range, width: int, buffer: HostBytes) -> Floats:
        dtype = FLOAT_TYPES[self.files.tensors[f"{self.name}.{tensor}"].dtype]
        scales = as_float32(self._read(tensor, rows, columns, width, buffer), dtype)
        if not (largest := max(scales.max(), -scales.min())) <= _LARGEST_SCALE:
            self._refuse(tensor, f"holds a scale of {largest:g}; Tonnage keeps scales up to {_LARGEST_SCALE}")
        return scales

    def _refuse(self, tensor: str, trouble: str) -> NoReturn:
        raise InputError(f"{self.files.model}: {self.name}.{tensor} {trouble}")


class _Gptq(StoredModule):
    """Codes are [word, row], scales [group, row], and zero points [group, row] with the rows packed into words."""

    codes_name, groups_name, order_setting = "qweight", "g_idx", "desc_act to true"
    zeros_advice = "set sym to false there, or correct checkpoint_format"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[CodeTile]:
        for first, some in batches(words, 4 * len(rows), _TILE_PIECES):
            yield 0, first, self._read("qweight", some, rows, self.rows, buffer).view(np.uint32).T

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[ScaleTile]:
        for first, some in batches(groups, 4 * len(rows)):
            scales = self._read_scales("scales", some, rows, self.rows, buffer)
            words = self._read("qzeros", some, covering(rows, self.word_codes), self._row_words, buffer)
            zeros = self._zeros(words.view(np.uint32))[:, rows.start % self.word_codes :][:, : len(rows)]
            if not self.format.zero_points and (zeros != self.middle).any():
                self._refuse(
                    "qzeros", f"holds zero points that are not the middle, against the settings: {self.zeros_advice}"
                )
            yield 0, first, scales.T, zeros.astype(np.float32).T if self.format.zero_points else None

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
        return unpack(words, self.format.bits)


class _Awq(_Gptq):
    """Codes are [column, row]. They and the zero points have eight rows in a word, out of order."""

    zeros_advice = "set zero_point to true there"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[CodeTile]:
        octets = covering(rows, 8)
        for first, some in batches(words, 4 * len(rows), _TILE_PIECES):
            columns = range(8 * some.start, 8 * some.stop)
            data = self._read("qweight", columns, octets, self._row_words, buffer)
            yield 0, first, AwqCodes(data.view(np.uint32), rows.start % 8, len(rows))

    @property
    def _codes_shape(self) -> tuple[int, int]:
        return self.columns, self._row_words

    def _zeros(self, words: Words) -> NDArray[np.uint8]:
        return unpack_awq(words)


class _Unpacked(StoredModule):
    """A signed byte or an FP8 value for each weight. Scales and zero points are [block of rows, group]."""

    codes_name, groups_name, order_setting = "weight", "weight_g_idx", "actorder to group"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[CodeTile]:
        for first, some in batches(rows, 4 * len(words), _TILE_PIECES):
            data = self._read("weight", some, range(4 * words.start, 4 * words.stop), self.columns, buffer)
            if self.format.number == "int8":
                data ^= 0x80
            yield first, 0, data.view(np.uint32)

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[ScaleTile]:
        for first, some in batches(rows, 4 * len(groups)):
            blocks = covering(some, self._block_rows)
            scales = self._by_row(self._read_scales(self._scales_name, blocks, groups, self.groups, buffer), some)
            yield first, 0, scales, self._zeros(some, groups, buffer) if self.format.zero_points else None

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
        yield Expected(self._scales_name, FLOAT_TYPES, self._scales_shape)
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


class _PackQuantized(_Unpacked):
    """Codes are [row, word]. Where each row has its own zero points, they are packed into words down the rows."""

    codes_name = "weight_packed"

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[CodeTile]:
        for first, some in batches(rows, 4 * len(words), _TILE_PIECES):
            data = self._read("weight_packed", some, words, self.columns // self.word_codes, buffer)
            yield first, 0, data.view(np.uint32)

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
        zeros = unpack(words.view(np.uint32).T.copy(), self.format.bits)
        return zeros[:, rows.start % self.word_codes :][:, : len(rows)].T.astype(np.float32)


PACKINGS: dict[Packing, type[StoredModule]] = {
    "gptq": _Gptq,
    "gptq_v2": _Gptq,
    "awq": _Awq,
    "pack_quantized": _PackQuantized,
    "unpacked": _Unpacked,
}
