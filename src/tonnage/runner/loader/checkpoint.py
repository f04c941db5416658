"""Where weights come from: a checkpoint, checked against the model's description, or random numbers."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import FLOAT_TYPES, read_header
from tonnage.core.options import FloatType
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import WeightTile, random_blocks
from tonnage.models.tied_head import are_equal
from tonnage.runner.loader.fused_experts import split_fused_experts
from tonnage.runner.loader.packings.stored import Expected, StoredModule
from tonnage.runner.loader.packings.table import PACKINGS
from tonnage.runner.loader.quantized_module import BlockModule, CodeModule, QuantizedModule
from tonnage.runner.loader.tensor_files import CHECK_CONFIG, TensorFiles, as_float32, batches, read_rows
from tonnage.spec.model import ModelSpec
from tonnage.spec.weights.formats import CodeFormat, Ggml
from tonnage.spec.weights.tensors import FLOAT_BYTES, Matrix, ModuleSlice

# What checkpoints carry besides their weights: derived tables, and scales for rounding activations and the KV cache,
# which we keep finer.
_REDUNDANT = re.compile(
    r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    r"|.*[._](input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)|.*\.[kv]_proj\.[kv]_bias"
)
_CONVERTED_VALUES = 1 << 14  # at a time, so that the temporaries stay small


class TensorSource(Protocol):
    """A source of named tensors: a checkpoint, or random weights."""

    def dtype(self, name: str) -> FloatType: ...

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        """Fill `into` with the tensor's bytes from `offset` on."""

    def read_rows(
        self, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
    ) -> Iterator[tuple[int, HostBytes]]:
        """The bytes `within` each of the tensor's `rows`, in pieces of [row, byte], each with its first index."""

    def quantized(self, matrix: Matrix, part: ModuleSlice) -> QuantizedModule | None:
        """The part's module, unless it is to be read as floats."""

    def stamps(self) -> dict[Path, tuple[int, ...]] | None:
        """For each of its files, numbers that change whenever the file does. None if it has no files."""

    def close(self) -> None: ...


def read_float32(source: TensorSource, name: str, shape: tuple[int, ...], start: int = 0) -> NDArray[np.float32]:
    """A tensor's values from the flat index `start` on. They come in pieces, so a 16-bit tensor is never held twice."""
    dtype, values = source.dtype(name), np.empty(shape, np.float32)
    flat, value_bytes = values.reshape(-1), FLOAT_BYTES[dtype]
    for first in range(0, len(flat), _CONVERTED_VALUES):
        piece = flat[first : first + _CONVERTED_VALUES]
        data = np.empty(len(piece) * value_bytes, np.uint8)
        source.read(name, (start + first) * value_bytes, data)
        piece[:] = as_float32(data, dtype)
    return values


class PlainCheckpoint(TensorFiles):
    """A `TensorSource` of floats in safetensors files, with no `ModelSpec` to check them against."""

    def __init__(self, name: str, paths: Sequence[Path], rename: Callable[[str], str] = str) -> None:
        """`rename` gives our name for each stored one."""
        super().__init__(name, {rename(key): tensor for path in paths for key, tensor in read_header(path).items()})

    def dtype(self, name: str) -> FloatType:
        return FLOAT_TYPES[self.tensors[name].dtype]

    def quantized(self, matrix: Matrix, part: ModuleSlice) -> StoredModule | None:
        return None


class Checkpoint(PlainCheckpoint):
    """A decoder's checkpoint, quantized or not. Opening it checks every name, shape and type against the spec."""

    def __init__(self, name: str, paths: Sequence[Path], spec: ModelSpec) -> None:
        super().__init__(name, paths, lambda stored: spec.tensor_name(_modern(stored)))
        self._apart = spec.unused_prefixes  # a tower checks its own as it loads
        self._tower_formats = spec.tower.stored_formats if spec.tower else ()
        try:
            split_fused_experts(self, spec)
            if spec.tied:
                self._tie_head(spec)
            self._check({tensor.name: tensor for tensor in self._expected(spec)})
        except InputError:
            self.close()
            raise

    def quantized(self, matrix: Matrix, part: ModuleSlice) -> StoredModule | None:
        if not (isinstance(part.quantized, CodeFormat) and part.quantized.packing):
            return None
        packing = PACKINGS[part.quantized.packing]
        module = packing(part.module, part.quantized, part.module_rows, matrix.module_columns, self)
        # Settings seldom say whether routers were quantized. What we keep as floats takes the same room either way.
        return module if matrix.quantized or module.is_present else None

    def tower_module(self, name: str, rows: int, columns: int) -> StoredModule | None:
        """A tower's module, if it is quantized. Its format is that one of the checkpoint's which its tensors fit."""
        # Some formats have the same tensors. The one with zero points, or with an order of columns, reads both.
        formats = sorted(self._tower_formats, key=lambda stored: (not stored.zero_points, not stored.permuted))
        errors = []
        for stored in formats:
            if not (isinstance(stored, CodeFormat) and stored.packing) or columns % stored.word_codes:
                continue
            module = PACKINGS[stored.packing](name, stored, rows, columns, self)
            if module.is_present:
                try:
                    self._require(list(module.expected()))
                    return module
                except InputError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        return None

    def _tie_head(self, spec: ModelSpec) -> None:
        """Some tools keep the head's name for the shared table, and others store it under both names."""
        head = self.tensors.pop(f"{spec.head_module}.weight", None)
        if head is None:
            return
        embedding = self.tensors.setdefault(f"{spec.embedding.parts[0].module}.weight", head)
        if not spec.pooler and not are_equal(head, embedding):
            raise InputError(
                f"{self.model} has a {spec.head_module} that differs from its embedding, though its config ties them, "
                "and the plan was made before that could be seen: start again"
            )

    def _expected(self, spec: ModelSpec) -> Iterator[Expected]:
        for weight in spec.weights:
            if not isinstance(weight, Matrix):
                if weight.stored:
                    yield Expected(weight.name, FLOAT_TYPES, weight.stored_shape)
                continue
            for part in {p.module: p for index in range(weight.count) for p in weight.expert(index).parts}.values():
                if module := self.quantized(weight, part):
                    if not module.is_present and self._holds_floats(part.module):
                        self._refuse_mismatch(part.module, "floats", "quantized")
                    yield from module.expected()
                else:
                    if self._holds_codes(part.module):
                        self._refuse_mismatch(part.module, "quantized", "floats")
                    yield Expected(f"{part.module}.weight", FLOAT_TYPES, (part.module_rows, weight.module_columns))
                if weight.bias or module:  # old GPTQ packers give every module a bias
                    bias = f"{part.module}.bias"
                    yield Expected(bias, FLOAT_TYPES, (part.module_rows,), "required" if weight.bias else "zeros")

    def _holds_floats(self, module: str) -> bool:
        weight = self.tensors.get(f"{module}.weight")
        return weight is not None and weight.dtype in FLOAT_TYPES

    def _holds_codes(self, module: str) -> bool:
        marks = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
        return not self._holds_floats(module) and any(f"{module}.{mark}" in self.tensors for mark in marks)

    def _refuse_mismatch(self, module: str, held: str, described: str) -> None:
        raise InputError(
            f"{self.model} holds {module} as {held}, but its config describes it as {described}: "
            "correct quantization_config in config.json, or with --hf-overrides"
        )

    def _require(self, expected: Collection[Expected]) -> None:
        model, tensors = self.model, self.tensors
        if missing := [e.name for e in expected if e.presence == "required" and e.name not in tensors]:
            raise InputError(f"{model} lacks the tensor {_some(missing)}: {CHECK_CONFIG}, and that no shard is missing")
        for name, types, shape, presence in (tensor for tensor in expected if tensor.name in tensors):
            self.require_form(name, types, shape, squeezes=True)
            if presence == "zeros" and not self._is_zero(name):
                raise InputError(f"{model}: {name} is not all zeros, and its config has no use for it: {CHECK_CONFIG}")

    def _check(self, expected: dict[str, Expected]) -> None:
        self._require(expected.values())
        others = (name for name in self.tensors if name not in expected and not name.startswith(self._apart))
        if unused := [name for name in others if not _REDUNDANT.fullmatch(name)]:
            raise InputError(
                f"{self.model} has the tensor {_some(unused)}, which its architecture does not use: {CHECK_CONFIG}"
            )

    def _is_zero(self, name: str) -> bool:
        for offset, some in batches(range(self.tensors[name].size_bytes), 1):
            data = np.empty(len(some), np.uint8)
            self.read(name, offset, data)
            if data.any():
                return False
        return True


class RandomWeights:
    """A `TensorSource` for `--load-format dummy`: a model's shapes without its files."""

    def __init__(self) -> None:
        self._values = np.random.default_rng(0).normal(0, 0.02, 65521).astype(np.float16)

    def dtype(self, name: str) -> FloatType:
        return "fp16"

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        into.view(np.float16)[:] = np.resize(np.roll(self._values, -(offset // 2)), len(into) // 2)

    def read_rows(
        self, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
    ) -> Iterator[tuple[int, HostBytes]]:
        return read_rows(self.read, name, rows, within, row_bytes, buffer)

    def quantized(self, matrix: Matrix, part: ModuleSlice) -> QuantizedModule | None:
        if isinstance(matrix.quantized, Ggml):
            return _RandomBlocks(part.module, matrix.quantized, part.module_rows, matrix.module_columns)
        if not (isinstance(matrix.quantized, CodeFormat) and matrix.quantized.packing):
            return None
        return _RandomCodes(part.module, matrix.quantized, part.module_rows, matrix.module_columns)

    def stamps(self) -> None:
        return None

    def close(self) -> None:
        """It holds no file."""


class _RandomBlocks(BlockModule):
    def blocks(self, rows: range, within: range, buffer: HostBytes) -> Iterator[tuple[int, HostBytes]]:
        random = np.random.default_rng([rows.start, *self.name.encode()])
        columns = len(within) // self.format.block.size_bytes * self.group_columns
        for first, some in batches(rows, len(within)):
            yield first, random_blocks(self.format, random, len(some), columns, 0.02)


class _RandomCodes(CodeModule):
    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        random = np.random.default_rng([rows.start, *self.name.encode()])
        for first, some in batches(rows, 4 * len(words)):
            tile = random.integers(2**32, size=(len(some), len(words)), dtype=np.uint32)
            if self.format.number == "fp8":
                tile &= 0xBFBFBFBF  # below 2 in size, and so never the code for NaN
            yield WeightTile("codes", first, 0, tile)

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        scale = 0.03 if self.format.number == "fp8" else 0.03 / self.middle
        for plane in self.format.scale_planes:
            value: np.generic = np.float32(self.middle if plane.name == "zeros" else scale)
            if plane.dtype == "uint8":
                value = np.uint8(0x38 if self.format.number == "nvfp4" else 120)  # 1 in E4M3, and 2^-7 in E8M0
            for first, some in batches(rows, 4 * len(groups)):
                yield WeightTile(plane.name, first, 0, np.full((len(some), len(groups) if plane.columns else 1), value))


def _modern(name: str) -> str:
    """Mistral's format has its own names for scales, and the first BERT checkpoints keep TensorFlow's for a norm's."""
    if ".qscale_" in name:
        name = name.replace("_fake_quantizer.qscale_act", "_scale")
        return name.replace(".qscale_weight", ".weight_scale").replace(".qscale_act", ".input_scale")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _some(names: list[str]) -> str:
    return f"{names[0]!r:.200}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
