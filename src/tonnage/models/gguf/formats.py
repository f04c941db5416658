"""Gives each matrix of a `ModelSpec` the format that holds its GGUF tensor exactly, in as many bytes."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_header import GgufTensor
from tonnage.core.files.gguf_model import GgufModel
from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.core.options import FloatType, Options
from tonnage.models.gguf.tensors import locate_weights, out_tile_heads
from tonnage.models.quantization.apply import QuantizationFlagError, quantized_while_loading
from tonnage.spec.layer import Body, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.formats import GGML_BLOCKS, Affine, Ggml, Mxfp4, WeightFormat
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

# By the name of the tensor's type. Floats have none.
FORMATS: dict[str, WeightFormat] = {
    "Q8_0": Affine("int8", 32, "gguf"),
    "Q4_0": Affine("int4", 32, "gguf"),
    "MXFP4": Mxfp4("gguf"),
    **{number.upper(): Ggml(number) for number in GGML_BLOCKS},
}


def with_gguf_formats(spec: ModelSpec, model: GgufModel, options: Options) -> ModelSpec:
    """Also checks the file's tensors against the spec, which takes only its header."""
    if options.load_format not in ("auto", "gguf"):
        raise InputError(f"{model.name} is in GGUF: leave out --load-format", "load_format")
    spec = replace(spec, layers=tuple(_with_out_tiles(model, index, layer) for index, layer in enumerate(spec.layers)))
    views = locate_weights(model, spec)

    def tensors_of(matrix: Matrix) -> list[GgufTensor]:
        return [views[f"{part.module}.weight"].tensor for part in matrix.parts]

    dtype = options.dtype or _float_type(tensor for matrix in spec.matrices for tensor in tensors_of(matrix))

    def part_as_stored(part: ModuleSlice, tensor: GgufTensor) -> ModuleSlice:
        would_round = FLOAT_TYPES.get(tensor.type.name, dtype) != dtype
        return replace(part, quantized=FORMATS.get(tensor.type.name), fp32=would_round and not options.dtype)

    def as_stored(matrix: Matrix) -> Matrix:
        if matrix.kept_as == "fp32":
            return matrix
        parts = tuple(map(part_as_stored, matrix.parts, tensors_of(matrix)))
        is_quantized = any(part.quantized for part in parts)
        return replace(matrix, parts=parts, kept_as="stored" if is_quantized else matrix.kept_as)

    spec = map_matrices(replace(spec, dtype=dtype), as_stored)
    asked = (options.quantization or "gguf").lower()
    if asked != "gguf" and any(matrix.quantized for matrix in spec.matrices):
        raise QuantizationFlagError(
            f"--quantization is {asked!r:.200}, but {model.name} is already quantized: leave the flag out",
            "quantization",
        )
    return spec if asked == "gguf" else quantized_while_loading(spec, asked)


def _float_type(tensors: Iterable[GgufTensor]) -> FloatType:
    """The model's dtype. Quantized files keep small matrices in F32, which says nothing of the model.

    Without 16-bit matrices it is bf16, in which all these families are published, and which never overflows.
    """
    values = Counter[str]()
    for tensor in set(tensors):
        values[tensor.type.name] += math.prod(tensor.shape)
    if 2 * values["F32"] > values.total():
        return "fp32"
    return "fp16" if values["F16"] > values["BF16"] else "bf16"


def _with_out_tiles(model: GgufModel, index: int, layer: Layer) -> Layer:
    def change(body: Body) -> Body:
        if not isinstance(body, GatedDeltaNet):
            return body
        return replace(body, out_tile_heads=out_tile_heads(model, index, body))

    return layer.map_bodies(change)
