"""Reads tensors from a checkpoint's files, a piece at a time, into the caller's buffer."""

import contextlib
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import StoredTensor
from tonnage.core.options import FloatType
from tonnage.core.sizes import KIB
from tonnage.kernels.interface import HostBytes

# Fills the buffer with the named tensor's bytes from an offset on.
Read = Callable[[str, int, HostBytes], None]

PIECE_BYTES = 512 * KIB  # of a piece that is copied or converted: it stays in the cache, and temporaries stay small
_CHEAP_GAP_BYTES = 16 * KIB  # reading this much more costs about as much as another call
CHECK_CONFIG = "check that config.json belongs to these weights"


@dataclass(frozen=True, slots=True)
class TensorView(StoredTensor):
    """A strided part of a stored tensor, with at most two axes. It starts at `offset`; strides count values."""

    stored_name: str
    row_stride: int
    column_stride: int


class TensorFiles:
    """A checkpoint's open files, from which tensors are read by name."""

    def __init__(self, model: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.model, self.tensors = model, dict(tensors)
        with contextlib.ExitStack() as opened:
            paths = {tensor.path for tensor in tensors.values()}
            try:
                self._files = {path: opened.enter_context(path.open("rb", buffering=0)) for path in paths}
            except OSError as error:
                raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
            self._stamps = {path: _stamp(file.fileno()) for path, file in self._files.items()}
            self._opened = opened.pop_all()

    def stamps(self) -> dict[Path, tuple[int, ...]]:
        """For each open file, numbers that change whenever it does. No program can set the last one back."""
        stats = {path: os.fstat(file.fileno()) for path, file in self._files.items()}
        return {path: (*self._stamps[path], stat.st_ino, stat.st_ctime_ns) for path, stat in stats.items()}

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        """Of a view, only whole rows can be read."""
        tensor = self.tensors[name]
        if not isinstance(tensor, TensorView):
            self._read_stored(name, offset, into)
            return
        row_bytes = tensor.size_bytes // math.prod(tensor.shape[:1])
        rows = range(offset // row_bytes, (offset + len(into)) // row_bytes)
        self._gather(name, tensor, rows, range(row_bytes), into.reshape(len(rows), row_bytes))

    def read_rows(
        self, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
    ) -> Iterator[tuple[int, HostBytes]]:
        """As the function of this name, for views too."""
        tensor = self.tensors[name]
        if not isinstance(tensor, TensorView) or _is_contiguous(tensor):
            yield from read_rows(self._read_stored, name, rows, within, row_bytes, buffer)
            return
        step = len(buffer) // len(within)
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            piece = buffer[: len(some) * len(within)].reshape(len(some), -1)
            self._gather(name, tensor, some, within, piece)
            yield first, piece

    def _gather(self, name: str, view: TensorView, rows: range, within: range, into: HostBytes) -> None:
        """Copies a rectangle of a view, reading a few of the stored rows at a time."""
        size = view.size_bytes // math.prod(view.shape)
        columns, target = range(within.start // size, within.stop // size), into.view(f"u{size}")
        lines, line_stride, items, item_stride = rows, view.row_stride, columns, view.column_stride
        if view.column_stride > view.row_stride:  # transposed: a stored row is one of the view's columns
            lines, line_stride, items, item_stride, target = items, item_stride, lines, line_stride, target.T
        start, span = items.start * item_stride, (len(items) - 1) * item_stride + 1
        has_gaps = (line_stride - span) * size > _CHEAP_GAP_BYTES
        for first, some in batches(lines, PIECE_BYTES if has_gaps else line_stride * size):
            data = np.empty((len(some), line_stride), f"u{size}")
            count = (len(some) - 1) * line_stride + span
            self._read_stored(name, (some.start * line_stride + start) * size, data.ravel()[:count].view(np.uint8))
            target[first : first + len(some)] = data[:, :span:item_stride]

    def _read_stored(self, name: str, offset: int, into: HostBytes) -> None:
        """Fails if the file was written to since it was opened. One that was replaced by renaming is still read."""
        tensor, done = self.tensors[name], 0
        descriptor = self._files[tensor.path].fileno()
        while done < len(into):
            try:
                count = os.preadv(descriptor, [into[done:].data], tensor.offset + offset + done)
            except OSError as error:
                raise InputError(f"cannot read {tensor.path}: {error.strerror}") from None
            if count == 0:
                raise InputError(f"{tensor.path} was cut short while it was in use: download it again")
            done += count
        if _stamp(descriptor) != self._stamps[tensor.path]:
            raise InputError(
                f"{tensor.path} was overwritten while it was in use: restart the server. To update a model that is "
                "being served, write the new file under another name and then rename it"
            )

    def require_form(
        self, name: str, types: Collection[str], shape: tuple[int, ...], *, squeezes: bool = False
    ) -> None:
        """If it `squeezes`, axes of length 1 do not count."""
        tensor, name = self.tensors[name], self.described(name)
        if tensor.dtype not in types:
            raise InputError(f"{self.model}: {name} is {tensor.dtype!r:.40}; it should be {', '.join(types)}")
        if tensor.shape != shape and not (squeezes and _squeezed(tensor.shape) == _squeezed(shape)):
            raise InputError(f"{self.model}: {name} has shape {list(tensor.shape)}, not {list(shape)}: {CHECK_CONFIG}")

    def described(self, name: str) -> str:
        """For messages."""
        tensor = self.tensors[name]
        return f"{name}, a part of {tensor.stored_name}," if isinstance(tensor, TensorView) else name

    def close(self) -> None:
        self._opened.close()


def batches(items: range, item_bytes: int, pieces: int = 1) -> Iterator[tuple[int, range]]:
    """Runs of about the size of so many pieces, each with the index of its first item."""
    step = max(1, pieces * PIECE_BYTES // item_bytes)
    return ((first, items[first : first + step]) for first in range(0, len(items), step))


def read_rows(
    read: Read, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
) -> Iterator[tuple[int, HostBytes]]:
    """The bytes `within` each of a tensor's `rows`, in pieces of [row, byte], each with its first index."""
    gap_bytes = row_bytes - len(within)
    whole_rows = gap_bytes <= _CHEAP_GAP_BYTES and row_bytes <= len(buffer)
    step = len(buffer) // (row_bytes if whole_rows else len(within))
    if whole_rows and gap_bytes:  # the caller may have to close the gaps, in a copy
        step = min(step, max(1, PIECE_BYTES // row_bytes))
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        if whole_rows:
            piece = buffer[: len(some) * row_bytes]
            read(name, some.start * row_bytes, piece)
            yield first, piece.reshape(len(some), -1)[:, within.start : within.stop]
        else:
            piece = buffer[: len(some) * len(within)].reshape(len(some), -1)
            for row, into in zip(some, piece, strict=True):
                read(name, row * row_bytes + within.start, into)
            yield first, piece


def as_float32(data: HostBytes, dtype: FloatType) -> NDArray[np.float32]:
    if dtype == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "fp16" else np.float32).astype(np.float32)


def _is_contiguous(view: TensorView) -> bool:
    return view.column_stride == 1 and view.row_stride == math.prod(view.shape[1:])


def _stamp(descriptor: int) -> tuple[int, int]:
    stat = os.fstat(descriptor)
    return stat.st_size, stat.st_mtime_ns


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Tools differ in whether a single scale, or a column of them, has axes of length 1."""
    return [size for size in shape if size != 1]
