"""The sizes of weights in memory. The runner lays them out with these same functions."""

from collections.abc import Iterable

from tonnage.core.options import FloatType
from tonnage.core.sizes import round_up
from tonnage.models.spec import FLOAT_BYTES, Matrix, Weight

BLOCK = 32  # kernels store matrices, keys and values in blocks of 32 x 32
ALIGN_BYTES = 64
DISK_ALIGN_BYTES = 4096  # of the offsets, lengths and addresses of direct I/O


def packed_bytes(matrix: Matrix, dtype: FloatType) -> int:
    return round_up(matrix.rows, BLOCK) * round_up(matrix.columns, BLOCK) * FLOAT_BYTES[dtype]


def vector_bytes(size: int) -> int:
    """Norm weights and biases are kept in fp32."""
    return round_up(4 * size, ALIGN_BYTES)


def weight_bytes(weight: Weight, dtype: FloatType) -> int:
    if isinstance(weight, Matrix):
        return packed_bytes(weight, dtype) + (vector_bytes(weight.rows) if weight.bias else 0)
    return vector_bytes(weight.size)


def bundle_bytes(weights: Iterable[Weight], dtype: FloatType) -> int:
    """Weights that lie together, such as one layer's, and can be read from a disk as one piece."""
    return round_up(sum(weight_bytes(weight, dtype) for weight in weights), DISK_ALIGN_BYTES)
