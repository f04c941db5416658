"""Reads tensors from safetensors files, a piece at a time, into the caller's buffer."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.options import FloatType
from tonnage.kernels.interface import HostBytes
from tonnage.models.safetensors_header import FLOAT_TYPES, StoredTensor, read_header
from tonnage.models.spec import ModelSpec
from tonnage.models.weights import Matrix

# What checkpoints carry besides their weights: derived tables, and a tied head's copy of the embedding.
_REDUNDANT = re.compile(r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)|lm_head\.weight")


class TensorSource(Protocol):
    def dtype(self, name: str) -> FloatType: ...

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        """Fill `into` with the tensor's bytes from `offset` on."""

    def close(self) -> None: ...


class Checkpoint:
    """Checks every name, shape and type against the model's description when it opens."""

    def __init__(self, name: str, paths: Sequence[Path], spec: ModelSpec) -> None:
        self._tensors: dict[str, StoredTensor] = {}
        for path in paths:
            named = ((spec.tensor_name(stored), tensor) for stored, tensor in read_header(path).items())
            self._tensors |= {key: tensor for key, tensor in named if not key.startswith(spec.unused_prefixes)}
        if spec.tied and "lm_head.weight" in self._tensors:  # some tools keep the head's name for the shared table
            self._tensors.setdefault(f"{spec.embedding.parts[0].module}.weight", self._tensors["lm_head.weight"])
        _check(name, self._tensors, dict(_expected_shapes(spec)))
        self._files = {path: path.open("rb", buffering=0) for path in paths}

    def dtype(self, name: str) -> FloatType:
        return FLOAT_TYPES[self._tensors[name].dtype]

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        tensor, done = self._tensors[name], 0
        while done < len(into):
            try:
                count = os.preadv(self._files[tensor.path].fileno(), [into[done:].data], tensor.offset + offset + done)
            except OSError as error:
                raise InputError(f"cannot read {tensor.path}: {error.strerror}") from None
            if count == 0:
                raise InputError(f"{tensor.path} was cut short while it was in use: download it again")
            done += count

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class RandomWeights:
    """For `--load-format dummy`: a model's shapes without its files."""

    def __init__(self) -> None:
        self._values = np.random.default_rng(0).normal(0, 0.02, 65521).astype(np.float16)

    def dtype(self, name: str) -> FloatType:
        return "fp16"

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        into.view(np.float16)[:] = np.resize(np.roll(self._values, -(offset // 2)), len(into) // 2)

    def close(self) -> None:
        """It holds no file."""


def read_rows(
    source: TensorSource, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
) -> Iterator[tuple[int, HostBytes]]:
    """The bytes `within` each of a tensor's `rows`, in pieces that fill the buffer, each with its first index."""
    step = len(buffer) // len(within)
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        piece = buffer[: len(some) * len(within)].reshape(len(some), -1)
        if len(within) == row_bytes:
            source.read(name, some.start * row_bytes, piece.ravel())
        else:
            for row, into in zip(some, piece, strict=True):
                source.read(name, row * row_bytes + within.start, into)
        yield first, piece


def as_float32(data: HostBytes, dtype: FloatType) -> NDArray[np.float32]:
    if dtype == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "fp16" else np.float32).astype(np.float32)


def _expected_shapes(spec: ModelSpec) -> Iterator[tuple[str, tuple[int, ...]]]:
    for weight in spec.weights:
        if not isinstance(weight, Matrix):
            yield weight.name, (weight.size,)
            continue
        for part in (part for index in range(weight.count) for part in weight.member(index).parts):
            yield f"{part.module}.weight", (part.module_rows, weight.module_columns)
            if weight.bias:
                yield f"{part.module}.bias", (part.module_rows,)


def _check(model: str, tensors: dict[str, StoredTensor], expected: dict[str, tuple[int, ...]]) -> None:
    advice = "check that config.json belongs to these weights"
    if missing := [name for name in expected if name not in tensors]:
        raise InputError(f"{model} lacks the tensor {_some(missing)}: {advice}, and that no shard is missing")
    for name, shape in expected.items():
        if tensors[name].dtype not in FLOAT_TYPES:
            raise InputError(f"{model}: {name} is {tensors[name].dtype!r:.40}; it should be {', '.join(FLOAT_TYPES)}")
        if tensors[name].shape != shape:
            raise InputError(f"{model}: {name} has shape {list(tensors[name].shape)}, not {list(shape)}: {advice}")
    if unused := [name for name in tensors if name not in expected and not _REDUNDANT.fullmatch(name)]:
        raise InputError(f"{model} has the tensor {_some(unused)}, which its architecture does not use: {advice}")


def _some(names: list[str]) -> str:
    return f"{names[0]!r:.200}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
