"""Where each tensor lies in a safetensors file.

The safetensors library maps the file and hides the offsets. Touched pages of a mapping count as resident memory, so
the loader needs the offsets, to read into a fixed buffer.
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

from tonnage.core.errors import InputError
from tonnage.core.options import FloatType

FLOAT_TYPES: dict[str, FloatType] = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
VALUE_BYTES = {"F8_E4M3": 1, "I8": 1, "U8": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size_bytes: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError
            _require_length(path, file_bytes, 8 + header_bytes)
            entries = json.loads(file.read(header_bytes))
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(path, 8 + header_bytes, **entry) for name, entry in entries.items()}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a valid safetensors file: download it again") from None
    _require_length(path, file_bytes, max((t.offset + t.size_bytes for t in tensors.values()), default=0))
    return tensors


def _tensor(path: Path, start: int, dtype: str, shape: list[int], data_offsets: list[int], **_: object) -> StoredTensor:
    begin, end = data_offsets
    if not all(isinstance(value, int) and value >= 0 for value in (*shape, begin, end - begin)):
        raise ValueError
    if dtype in VALUE_BYTES and end - begin != math.prod(shape) * VALUE_BYTES[dtype]:
        raise ValueError
    return StoredTensor(path, dtype, tuple(shape), start + begin, end - begin)


def _require_length(path: Path, actual_bytes: int, needed_bytes: int) -> None:
    if actual_bytes < needed_bytes:
        raise InputError(
            f"{path} is truncated: it has {actual_bytes:,} bytes and needs {needed_bytes:,}; download it again"
        )
