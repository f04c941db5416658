"""Applies quantization to a `ModelSpec`: gives each matrix the checkpoint's format, or that of --quantization."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import stored_names
from tonnage.models.common.config import Config
from tonnage.models.quantization.schemes import Role, Scheme
from tonnage.models.quantization.settings import METHODS, read_scheme
from tonnage.spec.model import ModelSpec
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.formats import Affine, CodeFormat, Ggml, WeightFormat
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

INT8 = Affine("int8", 64, None)
INT4 = Affine("int4", 32, None, zero_points=True, int8_activations=True)

_WHILE_LOADING = {"int8": INT8, "int4": INT4, "fp8": INT8, "experts_int8": INT8}
# The prefixes that tools have given the modules of a text model inside a wrapper.
_WRAPPED_PREFIXES = ("model.language_model.", "language_model.model.", "model.")
_EXPERT_NUMBER = re.compile(r"\.experts\.\d")


class QuantizationFlagError(InputError):
    """--quantization does not suit this checkpoint."""


def with_quantization(spec: ModelSpec, config: Config, files: ModelFiles, asked: str | None) -> ModelSpec:
    """`asked` is the value of --quantization."""
    scheme = read_scheme(config, files)
    asked = asked and asked.lower()
    if scheme is None:
        return quantized_while_loading(spec, asked) if asked else spec
    if asked and asked not in (scheme.method, *METHODS[scheme.method].flag_values):
        trouble = "cannot be quantized again" if asked in _WHILE_LOADING else "is read as that"
        raise QuantizationFlagError(
            f"--quantization is {asked!r:.200}, but {files.name} is already quantized as {scheme.method} "
            f"and {trouble}: leave the flag out",
            "quantization",
        )
    if spec.tower:
        spec = replace(spec, tower=replace(spec.tower, stored_formats=scheme.formats))
    return with_scheme(spec, scheme, () if scheme.lists_floats else _tensor_names(spec, files))


def with_scheme(spec: ModelSpec, scheme: Scheme, tensors: Collection[str] = ()) -> ModelSpec:
    """A module stays as floats, whatever the scheme, if the names of the checkpoint's `tensors` show it so."""

    def format_of(matrix: Matrix, part: ModuleSlice) -> WeightFormat | None:
        return None if _holds_floats(tensors, part.module) else _stored_format(spec, scheme, matrix, part)

    return _with_formats(spec, format_of)


def quantized_while_loading(spec: ModelSpec, asked: str) -> ModelSpec:
    if asked not in _WHILE_LOADING:
        raise QuantizationFlagError(
            f"--quantization is {asked!r:.200}, but the checkpoint is not quantized: "
            "leave the flag out, or give int8 or int4 to quantize it while it loads",
            "quantization",
        )

    def chosen(matrix: Matrix, _: ModuleSlice) -> WeightFormat | None:
        if matrix.kept_as != "stored" or (asked == "experts_int8" and matrix.count == 1):
            return None
        if matrix == spec.head:
            return INT8
        return None if matrix in spec.tables else _WHILE_LOADING[asked]

    quantized = _with_formats(spec, chosen)
    if quantized == spec:
        raise QuantizationFlagError(
            f"--quantization is {asked}, but {spec.architecture} has no experts: give int8 instead", "quantization"
        )
    return quantized


def with_int8_activations(spec: ModelSpec) -> ModelSpec:
    """For --activation-dtype int8. The kernels for it take 4-bit integers; other weights keep their finer inputs."""

    def chosen(_: Matrix, part: ModuleSlice) -> WeightFormat | None:
        if isinstance(part.quantized, Affine | Ggml) and part.quantized.number in ("int4", "q4_1", "q4_k"):
            return replace(part.quantized, int8_activations=True)
        return part.quantized

    changed = _with_formats(spec, chosen)
    if not any(matrix.quantized and matrix.quantized.int8_activations for matrix in changed.matrices):
        raise QuantizationFlagError(
            "--activation-dtype int8 is for 4-bit integer weights (GPTQ, AWQ, Q4_0, Q4_1 or Q4_K), "
            "and this model has none: leave the flag out",
            "activation_dtype",
        )
    return changed


def _with_formats(spec: ModelSpec, format_of: Callable[[Matrix, ModuleSlice], WeightFormat | None]) -> ModelSpec:
    def change(matrix: Matrix) -> Matrix:
        return replace(matrix, parts=tuple(replace(part, quantized=format_of(matrix, part)) for part in matrix.parts))

    return map_matrices(spec, change)


def _stored_format(spec: ModelSpec, scheme: Scheme, matrix: Matrix, part: ModuleSlice) -> WeightFormat | None:
    role: Role = "embedding" if matrix in spec.tables else "head" if matrix == spec.head else "linear"
    names = _aliases(spec, part.module)
    first = scheme.format_of([name.format(0) for name in names], role)
    for index in range(1, matrix.count if scheme.rules and scheme.names_experts and "{}" in part.module else 1):
        if scheme.format_of([name.format(index) for name in names], role) != first:
            raise InputError(
                f"{scheme.origin} gives {part.module.format(index)} another format than {part.module.format(0)}; "
                "Tonnage needs one format for all the experts of a layer"
            )
    if isinstance(first, CodeFormat) and matrix.columns * first.bits % 32:
        raise InputError(
            f"{scheme.origin} quantizes {part.module.format(0)}, whose rows of {matrix.columns:,} values "
            "do not fill whole 32-bit words; Tonnage cannot read that"
        )
    return first


def _tensor_names(spec: ModelSpec, files: ModelFiles) -> set[str]:
    """Those of the first expert stand for all."""
    try:
        names = stored_names(files, spec.weight_stem)
    except InputError:  # a plan needs no weights, and loading says what is wrong with them
        return set()
    return {spec.tensor_name(name) for name in names if ".experts.0." in name or not _EXPERT_NUMBER.search(name)}


def _holds_floats(tensors: Collection[str], module: str) -> bool:
    name, parent = module.format(0), module.partition(".{}")[0]
    if f"{name}.weight" in tensors:
        return not any(f"{name}.weight_scale{suffix}" in tensors for suffix in ("", "_2", "_inv"))
    return f"{parent}.down_proj" in tensors and f"{parent}.down_proj_weight_scale" not in tensors


def _aliases(spec: ModelSpec, module: str) -> list[str]:
    """Settings may name a wrapped model's modules under any of the prefixes that it has been saved with."""
    path = f"{module}."
    others = (theirs + path.removeprefix(ours) for theirs, ours in spec.prefix_aliases if path.startswith(ours))
    names = [module, *(other[:-1] for other in others if spec.tensor_name(other) == path)]
    for wrapped in _WRAPPED_PREFIXES[:2]:
        for name in [name for name in names if name.startswith(wrapped)]:
            names += [prefix + name.removeprefix(wrapped) for prefix in _WRAPPED_PREFIXES]
    return list(dict.fromkeys(names))
