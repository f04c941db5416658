"""The size of a checkpoint that NVIDIA's ModelOpt quantized. Tonnage plans these formats, but does not load them."""

import fnmatch
import re
from dataclasses import replace

from tonnage.models.common.config import Config
from tonnage.spec.model import ModelSpec
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights import Matrix, Quantized

# Formats that take as much room as each algorithm's: 4.5, 4.125, 8.25 and 8 bits a weight. The first match counts.
_SIZED_LIKE = {
    "NVFP4": Quantized("int4", 32, "unpacked"),
    "AWQ": Quantized("int4", 128, "unpacked"),
    "MXFP8": Quantized("int8", 64, "unpacked"),
    "FP8|INT8": Quantized("int8", None, "unpacked"),
}
_TEXT_PREFIX = re.compile(r"^((model|language_model|transformer|backbone)\.)+")


def with_modelopt_sizes(spec: ModelSpec, settings: Config) -> ModelSpec:
    patterns = settings.get_list(settings.first_key("exclude_modules", "ignore")).values.values()
    excluded = re.compile("|".join(fnmatch.translate(_common_name(str(pattern))) for pattern in patterns) or "$")
    layers = settings.get_section("quantized_layers")
    by_module = {_common_name(name): _format(layers.get_section(name)) for name in layers.values}
    usual = None if by_module else _format(settings)

    def format_of(matrix: Matrix, module: str) -> Quantized | None:
        name = _common_name(module.format(0))
        if name in by_module:
            return by_module[name]
        return None if matrix == spec.head or excluded.match(name) else usual

    def change(matrix: Matrix) -> Matrix:
        if matrix.kept_as != "stored" or matrix in spec.tables:
            return matrix
        return replace(matrix, parts=tuple(replace(p, quantized=format_of(matrix, p.module)) for p in matrix.parts))

    return map_matrices(spec, change)


def _format(settings: Config) -> Quantized:
    for pattern, quantized in _SIZED_LIKE.items():
        if re.search(pattern, str(settings.values.get("quant_algo")).upper()):
            return quantized
    settings.refuse("quant_algo", "Tonnage does not read it, and cannot tell how large its weights are")


def _common_name(module: str) -> str:
    """A module's name without what differs between families. The experts of a layer all have one name."""
    name = _TEXT_PREFIX.sub("", module).replace("block_sparse_moe", "mlp").replace("shared_experts", "shared_expert")
    return re.sub(r"(?<=\.experts)\.\d+\..*", "", name)
