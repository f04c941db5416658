"""The sizes of weights in memory. The runner lays them out with these same functions."""

from collections.abc import Iterable

from tonnage.core.options import FloatType
from tonnage.core.sizes import round_up
from tonnage.spec.weights.formats import CodeFormat
from tonnage.spec.weights.tensors import FLOAT_BYTES, Matrix, Weight

BLOCK = 32  # kernels store matrices, keys and values in blocks of 32 x 32
ALIGN_BYTES = 64
DISK_ALIGN_BYTES = 4096  # of the offsets, lengths and addresses of direct I/O


def float_type(matrix: Matrix, dtype: FloatType) -> FloatType:
    is_fp32 = matrix.kept_as == "fp32" or (matrix.parts[0].fp32 and not matrix.quantized)
    return "fp32" if is_fp32 else dtype


def group_columns(matrix: Matrix) -> int:
    """The columns of a quantized matrix that share a scale."""
    whole = round_up(matrix.inputs, BLOCK)
    return min(whole, matrix.quantized.group or whole) if matrix.quantized else whole


def packed_bytes(matrix: Matrix, dtype: FloatType) -> int:
    """Of one matrix, or one expert of a grouped one."""
    rows, columns = round_up(matrix.outputs, BLOCK), round_up(matrix.inputs, BLOCK)
    if matrix.quantized:
        return matrix.quantized.size_bytes(rows, columns)
    return rows * columns * FLOAT_BYTES[float_type(matrix, dtype)]


def padded_outputs(matrix: Matrix) -> int:
    """A GPU's library multiplies by 128 rows at a time. A matrix of a few rows is not worth padding for that."""
    is_padded = matrix.outputs % 128 == 64 and matrix.outputs > 512
    return matrix.outputs + 64 * is_padded


def spare_bytes(matrix: Matrix) -> int:
    """What that library's layout adds after the packed values: the padding's scales, and experts' 16-bit biases."""
    if not isinstance(matrix.quantized, CodeFormat) or matrix.outputs % 64:
        return 0
    rows, columns = padded_outputs(matrix), round_up(matrix.inputs, BLOCK)
    scale_bytes = (rows - matrix.outputs) * sum(plane.row_bytes(columns) for plane in matrix.quantized.scale_planes)
    return matrix.count * (scale_bytes + (2 * rows if matrix.bias and matrix.count > 1 else 0))


def vector_bytes(size: int) -> int:
    """Norm weights and biases are fp32, and column orders int32."""
    return round_up(4 * size, ALIGN_BYTES)


def matrix_sections(matrix: Matrix, dtype: FloatType) -> tuple[int, int, int]:
    """The bytes of the packed values with their spare room, the biases and the column orders, in that order."""
    permuted = matrix.quantized is not None and matrix.quantized.permuted
    return (
        matrix.count * packed_bytes(matrix, dtype) + spare_bytes(matrix),
        vector_bytes(matrix.count * matrix.outputs) if matrix.bias else 0,
        vector_bytes(matrix.count * matrix.inputs) if permuted else 0,
    )


def weight_bytes(weight: Weight, dtype: FloatType) -> int:
    return sum(matrix_sections(weight, dtype)) if isinstance(weight, Matrix) else vector_bytes(weight.size)


def bundle_bytes(weights: Iterable[Weight], dtype: FloatType) -> int:
    """Weights that lie together, such as one layer's, and can be read from a disk as one piece."""
    return round_up(sum(weight_bytes(weight, dtype) for weight in weights), DISK_ALIGN_BYTES)
