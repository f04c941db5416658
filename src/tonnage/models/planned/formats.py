"""The weight formats of a model that is only planned, estimated where Tonnage does not read its quantization."""

from collections.abc import Iterator
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.common.config import Config
from tonnage.models.quantization.apply import QuantizationFlagError, with_quantization, with_scheme
from tonnage.models.quantization.modelopt import estimate_modelopt
from tonnage.models.quantization.settings import find_settings
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import Moe
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.formats import Affine
from tonnage.spec.weights.tensors import Matrix


def with_formats(
    spec: ModelSpec, config: Config, files: ModelFiles, options: Options
) -> tuple[ModelSpec, tuple[str, ...]]:
    """With the checkpoint's formats, and what was assumed if Tonnage does not read them."""
    try:
        return with_quantization(spec, config, files, options.quantization), ()
    except QuantizationFlagError:
        raise
    except InputError:
        spec, assumption = roughly_quantized(spec, find_settings(config, files))
        return spec, (assumption,)


def roughly_quantized(spec: ModelSpec, settings: Config) -> tuple[ModelSpec, str]:
    if settings.values.get("quant_method") == "modelopt":
        algorithm = f"{settings.values['quant_algo']!s:.40}"
        spec = with_scheme(spec, estimate_modelopt(settings))
        return spec, f"its weights stay as NVIDIA's ModelOpt stored them ({algorithm})"
    method = str(settings.values.get("quant_method")).lower()
    if "fp4" in method or settings.get_bool("load_in_4bit", False) or settings.values.get("bits") == 4:
        bits = 4
    elif "8" in method or settings.get_bool("load_in_8bit", False) or settings.values.get("bits") == 8:
        bits = 8
    else:
        settings.refuse("quant_method", "Tonnage does not read it, and cannot tell how large its weights are")
    quantized = Affine("int4" if bits == 4 else "int8", 64, "unpacked")

    def change(matrix: Matrix) -> Matrix:
        if matrix.kept_as != "stored" or matrix in (*spec.tables, spec.head):
            return matrix
        return replace(matrix, parts=tuple(replace(part, quantized=quantized) for part in matrix.parts))

    return map_matrices(spec, change), f"its layers' matrices take {bits}.25 bits a weight, scales included"


def float_experts(spec: ModelSpec, settings: Config) -> Iterator[str]:
    """Quantization settings that reach no expert probably call the modules otherwise than the spec does."""
    experts = [body.experts.down for body in spec.bodies if isinstance(body, Moe)]
    if settings.values and experts and not any(matrix.quantized for matrix in experts):
        yield "its experts are floats, as its quantization settings seem to name none of them"
