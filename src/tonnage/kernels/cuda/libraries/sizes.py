"""Which calls the libraries can take, and the memory that they need. It imports neither torch nor Triton.

A library's inputs, and Humming's outputs, lie in the scratch buffer `sums`. What a library allocates for itself is the
plan's `library_outputs`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tonnage.core.options import FloatType
from tonnage.core.sizes import MIB, ceil_div, round_up
from tonnage.kernels.spans import LONG_SPAN_ROWS
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.mixers import Attention, LatentAttention
from tonnage.spec.weights.formats import CodeFormat
from tonnage.spec.weights.layout import BLOCK, group_columns, padded_outputs
from tonnage.spec.weights.tensors import Matrix

ALIGN_BYTES = 256  # of each array in `sums`
MIN_TILE_VECTORS, MAX_TILE_VECTORS = 8, 256  # of Humming's kernels
EXPANDED_HEADS = 16  # of MLA, at a time. All of DeepSeek's 128 would take 96 KiB for each key.
DELTA_ROWS = 1024  # at a time. FLA allocates 60 to 100 KiB for each.
_DELTA_CHUNK_ROWS = 64
_SPARE_BYTES = 4 * MIB  # torch's allocator rounds up to 2 MiB, and keeps small tensors in a block of their own


class Need(NamedTuple):
    """One library call's bytes."""

    sums: int
    outputs: int = 0


def humming_takes(matrix: Matrix, dtype: FloatType) -> bool:
    """Its scales have the model's type. Those of FP8 and FP4 weights are too small for fp16."""
    if not isinstance(matrix.quantized, CodeFormat):
        return False
    if dtype not in (("bf16", "fp16") if matrix.quantized.number[:3] == "int" else ("bf16",)):
        return False
    group = scale_columns(matrix)
    whole_groups = not group or (group.bit_count() == 1 and matrix.inputs % group == 0)
    return whole_groups and padded_outputs(matrix) % 128 == 0 and matrix.outputs % 64 == matrix.inputs % BLOCK == 0


def scale_columns(matrix: Matrix) -> int:
    """The columns that share a scale, or 0 for all."""
    group = group_columns(matrix)
    return 0 if group >= matrix.inputs and matrix.quantized and matrix.quantized.number[-3:] != "fp4" else group


def takes_fp8_activations(matrix: Matrix) -> bool:
    asked = matrix.quantized is not None and matrix.quantized.fp8_activations
    return asked and scale_columns(matrix) in (0, 128) and matrix.inputs % 64 == 0


def padded_choices(vectors: int, experts: int) -> int:
    """The most entries of a list of choices in which each expert's fill whole tiles."""
    return vectors + min(vectors, experts) * (MAX_TILE_VECTORS - 1)


def flash_takes(head_dim: int) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256


def fla_takes(key_dim: int, value_dim: int) -> bool:
    """It takes others too, but its kernels are tuned and tested on these."""
    return key_dim in (32, 64, 128, 256) and value_dim in (32, 64, 128, 256)


class LibrarySizes:
    """The largest need of any library, whether or not it is installed."""

    def __init__(self, spec: ModelSpec) -> None:
        self._bodies = spec.bodies if spec.dtype != "fp32" else ()
        choices = {piece: g.choices for body in spec.bodies for g in body.grouped_gemms for piece in g.matrix.pieces}
        self._gemms = {
            (each.outputs, each.inputs * takes_fp8_activations(each), each.count, choices.get(each, 1))
            for each in spec.gemm_matrices
            if each != spec.head and humming_takes(each, spec.dtype)  # the head's fit in the room of fp32 logits
        }
        self._mixers = list({_mixer_key(body): body for body in self._bodies}.values())

    def need(self, rows: int) -> Need:
        needs = [Need(0), *(_humming_need(rows, *gemm) for gemm in self._gemms)]
        if rows >= LONG_SPAN_ROWS:
            needs += self._prefill_needs(rows)
        sums, outputs = map(max, zip(*needs, strict=True))
        return Need(sums and sums + 8 * ALIGN_BYTES, outputs and round_up(outputs, MIB) + _SPARE_BYTES)

    def _prefill_needs(self, rows: int) -> Iterator[Need]:
        """Attention gets room for at least twice as many keys as rows."""
        for body in self._mixers:
            if isinstance(body, Attention) and body.causal and not body.score_cap and flash_takes(body.head_dim):
                yield _flash_need(rows, body.heads, body.head_dim, 2 * body.kv_heads * body.head_dim)
            elif isinstance(body, LatentAttention) and flash_takes(size := body.query.rows // body.heads):
                heads = min(body.heads, EXPANDED_HEADS)
                yield _flash_need(rows, heads, size, body.latent.rows + 2 * heads * size)
            elif isinstance(body, GatedDeltaNet) and fla_takes(body.key_dim, body.value_dim):
                yield _delta_need(min(rows, DELTA_ROWS), body)


def _mixer_key(body: object) -> object:
    """Layers of one kind differ only in their weights' names, and the planner asks for many chunk sizes."""
    if isinstance(body, Attention):
        return body.heads, body.kv_heads, body.head_dim, body.causal, body.score_cap
    return (type(body), body.heads) if isinstance(body, LatentAttention | GatedDeltaNet) else None


def _humming_need(rows: int, outputs: int, fp8_inputs: int, experts: int, choices: int) -> Need:
    vectors = rows * choices
    listed = padded_choices(vectors, experts) if experts > 1 else 0
    vector_bytes = 2 * outputs + fp8_inputs + 4 * ceil_div(fp8_inputs, 128)
    return Need(vectors * vector_bytes + 4 * (listed + listed // MIN_TILE_VECTORS))


def _flash_need(rows: int, heads: int, head_dim: int, key_values: int) -> Need:
    return Need(2 * (rows * heads * head_dim + (2 * rows + BLOCK) * key_values), rows * heads * (2 * head_dim + 4))


def _delta_need(rows: int, net: GatedDeltaNet) -> Need:
    """FLA allocates w, u, the new values, the outputs, the decays, a square and a state for each chunk."""
    state = net.heads * net.key_dim * net.value_dim
    inputs = rows * (4 * net.key_heads * net.key_dim + net.heads * (2 * net.value_dim + 8))
    by_row = rows * net.heads * (2 * net.key_dim + 6 * net.value_dim + 4 * _DELTA_CHUNK_ROWS + 4)
    return Need(inputs + 4 * state, by_row + 2 * state * ceil_div(rows, _DELTA_CHUNK_ROWS) + 4 * state)
