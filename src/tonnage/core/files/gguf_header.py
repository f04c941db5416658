"""Parses the header of a GGUF file: its metadata, and each tensor's type, shape and place.

The `gguf` package is not used here. Its reader needs the whole file, which a plan does not download, and it takes
seconds on a vocabulary.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tonnage.core.errors import InputError
from tonnage.core.files.text_files import reject_lfs_pointer
from tonnage.core.sizes import KIB, MIB, round_up

MAGIC = b"GGUF"
FIRST_READ_BYTES = 256 * KIB  # enough for a header that holds no vocabulary
MAX_HEADER_BYTES = 128 * MIB  # Gemma 4's, with 262,144 tokens and twice as many merges, takes 15 MiB

_MAX_KEYS = _MAX_TENSORS = 1 << 16
_MAX_ITEMS = 1 << 22  # in all the arrays; Gemma 4's have 1.3 million
_MAX_AXES = 4
_VOCABULARY_KEYS = frozenset(f"tokenizer.ggml.{key}" for key in ("tokens", "merges", "scores", "token_type"))
# The `struct` code of each type of value, by its number. 8 is a string, and 9 an array.
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class GgmlType(NamedTuple):
    """A tensor's type. A row is a whole number of blocks."""

    name: str
    block_values: int
    block_bytes: int


GGML_TYPES = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    20: GgmlType("IQ4_NL", 32, 18),
    23: GgmlType("IQ4_XS", 256, 136),
    30: GgmlType("BF16", 1, 2),
    39: GgmlType("MXFP4", 32, 17),
}
# The types that are refused. Their names are for the message.
OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"}
OTHER_TYPES |= {24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8"}
OTHER_TYPES |= {33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0"}


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """One tensor of a GGUF file. Its shape has the slowest axis first, as in PyTorch; the file lists it in reverse."""

    name: str
    path: Path  # only the file's name, while that is still on the Hub
    type: GgmlType
    shape: tuple[int, ...]
    offset: int

    @property
    def size_bytes(self) -> int:
        return self.bytes_of(math.prod(self.shape))

    def bytes_of(self, values: int) -> int:
        return values // self.type.block_values * self.type.block_bytes


class GgufHeader(NamedTuple):
    """What a GGUF file says of itself."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    size_bytes: int


def parse_header(path: Path, read: Callable[[int, int], bytes], *, vocabulary: bool = False) -> GgufHeader:
    """`read(offset, count)` gives the file's bytes, and fewer at its end. The vocabulary is left out unless wanted."""
    return _Parser(path, read).parse(vocabulary)


def truncated(path: Path, actual_bytes: int, needed_bytes: int) -> InputError:
    return InputError(
        f"{path} is truncated: it has {actual_bytes:,} bytes and needs at least {needed_bytes:,}; download it again"
    )


class _Parser:
    def __init__(self, path: Path, read: Callable[[int, int], bytes]) -> None:
        self._path, self._read = path, read
        self._data, self._position, self._items = read(0, FIRST_READ_BYTES), 0, 0

    def parse(self, vocabulary: bool) -> GgufHeader:
        self._check_start()
        tensor_count, key_count = self._count("tensors", _MAX_TENSORS), self._count("metadata keys", _MAX_KEYS)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            if key in metadata:
                self._refuse(f"it has the key {key!r:.200} twice")
            metadata[key] = self._value(self._number("I"), wanted=vocabulary or key not in _VOCABULARY_KEYS)
        listed = [self._tensor_info() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            self._refuse(f"general.alignment is {alignment!r:.40}, which is no power of two")
        start = round_up(self._position, alignment)
        tensors = {name: GgufTensor(name, self._path, kind, shape, start + at) for name, kind, shape, at in listed}
        if len(tensors) < len(listed):
            self._refuse("two of its tensors have the same name")
        end = start
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
            if tensor.offset < end or tensor.offset % alignment:
                self._refuse(f"the tensor {tensor.name!r:.200} overlaps another, or is not aligned")
            end = tensor.offset + tensor.size_bytes
        return GgufHeader(metadata, tensors, self._position)

    def _check_start(self) -> None:
        reject_lfs_pointer(self._path, self._data)
        if self._data[:4] in (b"lmgg", b"fmgg", b"tjgg"):
            raise InputError(f"{self._path} is in the GGML format that came before GGUF: use a GGUF copy of the model")
        if self._data[:4] != MAGIC:
            raise InputError(f"{self._path} is no GGUF file: it starts with {self._data[:16]!r}; download it again")
        self._position = len(MAGIC)
        version = self._number("I")
        if version not in (2, 3):
            what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of GGUF"
            raise InputError(f"{self._path} {what}; Tonnage reads little-endian files of versions 2 and 3")

    def _tensor_info(self) -> tuple[str, GgmlType, tuple[int, ...], int]:
        name, axes = self._string(), self._number("I")
        if not 1 <= axes <= _MAX_AXES:
            self._refuse(f"the tensor {name!r:.200} has {axes:,} axes")
        shape, number = tuple(reversed(self._numbers("Q", axes))), self._number("I")
        if number not in GGML_TYPES:
            raise InputError(
                f"{self._path} holds {name!r:.200} as {OTHER_TYPES.get(number, f'type {number}')}, which Tonnage does "
                f"not read: choose another quantization, such as Q4_K_M. It reads "
                f"{', '.join(sorted(kind.name for kind in GGML_TYPES.values()))}"
            )
        kind = GGML_TYPES[number]
        if not 0 < math.prod(shape) < 2**48 or shape[-1] % kind.block_values:
            self._refuse(f"the {kind.name} tensor {name!r:.200} has the shape {list(shape)}")
        return name, kind, shape, self._number("Q")

    def _value(self, kind: int, *, wanted: bool) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            value = self._number(self._code(kind))
            return _shortest(value) if self._code(kind) == "f" else value
        kind, count = self._number("I"), self._count("items in an array", _MAX_ITEMS)
        self._items += count
        if self._items > _MAX_ITEMS:
            self._refuse(f"its arrays claim {self._items:,} items or more, and the limit is {_MAX_ITEMS:,}")
        items = self._strings(count, wanted) if kind == _STRING else self._numbers(self._code(kind), count)
        return list(items) if wanted else None

    def _code(self, kind: int) -> str:
        if kind not in _CODES:
            self._refuse(f"its metadata has a value of the unknown type {kind}")
        return _CODES[kind]

    def _count(self, what: str, limit: int) -> int:
        count: int = self._number("Q")
        if count > limit:
            self._refuse(f"its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self._position
        self._position += count * struct.calcsize(f"<{code}")
        return struct.unpack_from(f"<{count}{code}", self._up_to(self._position), start)

    def _string(self) -> str:
        return self._strings(1, wanted=True)[0]

    def _strings(self, count: int, wanted: bool) -> list[str]:
        """Nearly all of a header is read in this loop."""
        data, position, unpack, strings = self._data, self._position, _LENGTH.unpack_from, []
        size = len(data)
        for _ in range(count):
            start = position + 8
            if start > size:
                data = self._up_to(start)
                size = len(data)
            position = start + unpack(data, position)[0]
            if position > size:
                data = self._up_to(position)
                size = len(data)
            if wanted:
                strings.append(data[start:position].decode(errors="replace"))
        self._position = position
        return strings

    def _up_to(self, end: int) -> bytes:
        """The start of the file, with at least so many bytes. It grows eightfold, as a read from the Hub is slow."""
        if end > MAX_HEADER_BYTES:
            self._refuse(f"its header claims {end:,} bytes or more, and the limit is {MAX_HEADER_BYTES:,}")
        if end > len(self._data):
            wanted = min(MAX_HEADER_BYTES, max(end, 8 * len(self._data)))
            self._data += self._read(len(self._data), wanted - len(self._data))
        if end > len(self._data):
            raise truncated(self._path, len(self._data), end)
        return self._data

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self._path} is not a valid GGUF file: {reason}; download it again")


def _shortest(value: float) -> float:
    """The shortest decimal that gives this fp32, so that a config's 0.6 is not read back as 0.6000000238."""
    if not abs(value) < 1e38:
        return value
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(decimal for decimal in decimals if struct.pack("<f", decimal) == struct.pack("<f", value))
