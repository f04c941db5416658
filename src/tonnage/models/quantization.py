"""Decides in what numbers each matrix of a model is kept."""

from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.models.config import Config
from tonnage.models.spec import ModelSpec, map_matrices
from tonnage.models.weights import Matrix, Quantized

INT8 = Quantized("int8", 64, None)
INT4 = Quantized("int4", 64, None, zero_points=True)

_WHILE_LOADING = {"int8": INT8, "int4": INT4, "fp8": INT8, "experts_int8": INT8}


def with_quantization(spec: ModelSpec, config: Config, files: ModelFiles, asked: str | None) -> ModelSpec:
    if config.has("quantization_config"):
        config.section("quantization_config").refuse("quant_method", "Tonnage reads only unquantized checkpoints")
    return spec if asked is None else _quantized_while_loading(spec, asked)


def _quantized_while_loading(spec: ModelSpec, asked: str) -> ModelSpec:
    if asked not in _WHILE_LOADING:
        raise InputError(
            f"--quantization is {asked!r:.200}, but the checkpoint is not quantized: "
            "leave the flag out, or give int8 or int4 to quantize it while it loads",
            "quantization",
        )

    def change(matrix: Matrix) -> Matrix:
        if matrix.kept_as != "stored" or (asked == "experts_int8" and matrix.count == 1):
            return matrix
        if matrix == spec.embedding and not spec.tied:  # it is only indexed
            return matrix
        quantized = INT8 if matrix == spec.head else _WHILE_LOADING[asked]
        return replace(matrix, parts=tuple(replace(part, quantized=quantized) for part in matrix.parts))

    return map_matrices(spec, change)
