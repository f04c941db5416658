"""What all packings share: a quantized module's tensors in a checkpoint's files."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import FLOAT_TYPES, VALUE_BYTES
from tonnage.kernels.interface import HostBytes
from tonnage.runner.loader.quantized_module import CodeModule, Floats
from tonnage.runner.loader.tensor_files import TensorFiles, as_float32

LARGEST_SCALE = 255  # kernels keep 256 times a scale in fp16
TILE_PIECES = 4  # codes stay in the buffer, and each tile makes the kernels' threads meet, so tiles are larger


class Expected(NamedTuple):
    """A tensor that a checkpoint should hold, with its allowed types and its shape."""

    name: str
    types: Collection[str]
    shape: tuple[int, ...]
    # `zeros` is optional too: some packers save it where it has no effect.
    presence: Literal["required", "optional", "zeros"] = "required"


@dataclass(frozen=True)
class StoredModule(CodeModule):
    """A `CodeModule` in a checkpoint's files. Each packing is a subclass."""

    files: TensorFiles

    codes_name: ClassVar[str]

    @property
    def is_present(self) -> bool:
        """Whether the checkpoint holds the module quantized."""
        codes = self.files.tensors.get(f"{self.name}.{self.codes_name}")
        return codes is not None and codes.dtype not in FLOAT_TYPES

    def expected(self) -> Iterator[Expected]:
        for tensor in self._tensors():
            yield Expected(f"{self.name}.{tensor.name}", *tensor[1:])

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

    def _read_floats(self, tensor: str, rows: range, columns: range, width: int, buffer: HostBytes) -> Floats:
        dtype = FLOAT_TYPES[self.files.tensors[f"{self.name}.{tensor}"].dtype]
        return as_float32(self._read(tensor, rows, columns, width, buffer), dtype)

    def _refuse(self, tensor: str, trouble: str) -> NoReturn:
        raise InputError(f"{self.files.model}: {self.files.described(f'{self.name}.{tensor}')} {trouble}")


class AffineModule(StoredModule):
    """A module in an `Affine` format. It may have a tensor that gives each column's group."""

    groups_name: ClassVar[str]
    order_setting: ClassVar[str]

    def expected(self) -> Iterator[Expected]:
        yield from super().expected()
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

    def _read_scales(self, tensor: str, rows: range, columns: range, width: int, buffer: HostBytes) -> Floats:
        scales = self._read_floats(tensor, rows, columns, width, buffer)
        if not (largest := max(scales.max(), -scales.min())) <= LARGEST_SCALE:
            self._refuse(tensor, f"holds a scale of {largest:g}; Tonnage keeps scales up to {LARGEST_SCALE}")
        return scales
