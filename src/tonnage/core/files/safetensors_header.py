"""Reads safetensors headers: each tensor's dtype, shape and place in its file.

The safetensors library maps the file and hides the offsets. Touched pages of a mapping count as resident memory, so
the loader needs the offsets, to read into a fixed buffer.
"""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tonnage.core.errors import InputError
from tonnage.core.files.hub import Span, UnreachableError
from tonnage.core.files.model_files import ModelFiles, WeightStem
from tonnage.core.files.text_files import reject_lfs_pointer
from tonnage.core.options import FloatType

FLOAT_TYPES: dict[str, FloatType] = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
VALUE_BYTES = {"F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_USUAL_HEADER_BYTES = 100_000  # one request covers most headers


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One tensor of a safetensors file: its dtype, its shape and its byte range."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size_bytes: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            reject_lfs_pointer(path, file.peek())
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise _invalid(path)
            _require_length(path, file_bytes, 8 + header_bytes)
            tensors = _parse(path, file.read(header_bytes))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    end = 8 + header_bytes
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.size_bytes)):
        if tensor.offset != end:  # the format allows no gap and no overlap
            raise _invalid(path)
        end += tensor.size_bytes
    _require_length(path, file_bytes, end)
    if file_bytes > end:
        raise InputError(
            f"{path} has {file_bytes:,} bytes, but its header describes {end:,}, as when a download began again "
            "in the same file: download it again"
        )
    return tensors


def stored_tensors(
    files: ModelFiles, stems: Sequence[WeightStem] = ("model", "consolidated")
) -> dict[str, StoredTensor]:
    """Of all the weight files, from their headers alone; none unless every header can be had.

    A tensor that is still on the Hub has its file's name as its path.
    """
    for stem in stems:
        try:
            paths = {name: files.local_path(name) for name in files.weight_filenames(stem)}
        except UnreachableError:
            continue
        headers = [read_header(path) for path in paths.values() if path]
        headers += _remote_headers(files, [name for name, path in paths.items() if path is None])
        if headers and all(headers):
            return {name: tensor for header in headers for name, tensor in header.items()}
    return {}


def stored_names(files: ModelFiles, stem: WeightStem) -> list[str]:
    """The names of the tensors, from the index where there is one, as that is quicker than many headers."""
    index = None if files.lists(f"{stem}.safetensors") else files.json(f"{stem}.safetensors.index.json")
    if index and isinstance(index.get("weight_map"), dict):
        return list(index["weight_map"])
    return list(stored_tensors(files, [stem]))


def _remote_headers(files: ModelFiles, names: list[str]) -> list[dict[str, StoredTensor]]:
    starts = dict(zip(names, files.read_remote([Span(name, 0, _USUAL_HEADER_BYTES) for name in names]), strict=True))
    ends = {name: 8 + int.from_bytes(start[:8], "little") for name, start in starts.items()}
    long = [name for name in names if 0 < len(starts[name]) < ends[name] <= _MAX_HEADER_BYTES]
    starts.update(zip(long, files.read_remote([Span(name, 0, ends[name]) for name in long]), strict=True))
    return [
        _parse(Path(name), start[8 : ends[name]]) if len(start) >= ends[name] else {} for name, start in starts.items()
    ]


def _parse(path: Path, header: bytes) -> dict[str, StoredTensor]:
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        return {name: _tensor(path, 8 + len(header), **entry) for name, entry in entries.items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _invalid(path) from None


def _invalid(path: Path) -> InputError:
    return InputError(f"{path} is not a valid safetensors file: download it again")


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
