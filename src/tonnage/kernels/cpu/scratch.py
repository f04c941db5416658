"""The sizes of the CPU kernels' scratch buffers, for the planner. csrc/bindings.cpp checks each call against them.

It needs no native module, so a plan can be made where the kernels are not built.
"""

from tonnage.core.options import KvType
from tonnage.core.sizes import KIB, round_up
from tonnage.spec.kv_layout import KV_VALUE_BYTES
from tonnage.spec.lora import lora_matrices
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.mixers import PagedMixer
from tonnage.spec.weights.layout import BLOCK

_GEMM_SUMS_BYTES = 192 * KIB  # Linear::scratch_bytes, in the widest build
_QUERY_BLOCK_ROWS, _RUN_PAGES = 96, 8  # as in csrc/attention.cpp


class CpuScratchSizes:
    """What a model needs of scratch on a CPU, whatever the size of its steps."""

    def __init__(self, spec: ModelSpec, kv_dtype: KvType) -> None:
        matrices = [*spec.gemm_matrices, *lora_matrices(spec, range(len(spec.layers)))]
        grouped = [gemm for body in spec.bodies for gemm in body.grouped_gemms]
        inputs = [round_up(matrix.inputs, BLOCK) for matrix in matrices]
        inputs += [gemm.choices * round_up(gemm.matrix.inputs, BLOCK) for gemm in grouped]
        self._operand_row_bytes = 4 * max(inputs)
        self._thread_bytes = _thread_bytes(spec, kv_dtype)

    def scratch_bytes(self, rows: int, threads: int) -> dict[str, int]:
        """`shared_scratch` holds the left operand of a GEMM, in the order in which the kernel reads it."""
        return {"shared_scratch": rows * self._operand_row_bytes, "thread_scratch": threads * self._thread_bytes}


def _thread_bytes(spec: ModelSpec, kv_dtype: KvType) -> int:
    """The largest need of a GEMM's partial sums, of the sampler, of sorting a panel's columns, and of attention."""
    needs = [_GEMM_SUMS_BYTES, 8 * round_up(spec.vocab_size, 16)]
    needs += [BLOCK * round_up(m.inputs, BLOCK) for m in spec.matrices if m.quantized and m.quantized.permuted]
    for body in spec.bodies:
        if isinstance(body, PagedMixer):
            needs.append(_attention_bytes(body.kv_cache.shape, body.heads, KV_VALUE_BYTES[kv_dtype]))
    return round_up(max(needs), 4 * KIB)


def _attention_bytes(shape: HeadShape, query_heads: int, value_bytes: int) -> int:
    """A block of queries and their sums; for a latent cache, also a run of pages transposed into values."""
    block_rows, size = max(_QUERY_BLOCK_ROWS, query_heads // shape.heads) + 1, round_up(shape.size, BLOCK)
    transposed_bytes = _RUN_PAGES * BLOCK * size * value_bytes if shape.latent else 0
    return block_rows * (8 * size + 68) + 50 * KIB + transposed_bytes
