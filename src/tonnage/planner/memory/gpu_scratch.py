"""What a GPU's kernels need besides the layers' own buffers."""

from collections.abc import Iterator, Sequence

from tonnage.core.sizes import MIB
from tonnage.spec.kv_layout import head_shape
from tonnage.spec.model import Body, DenseMlp, LatentAttention, LinearAttention, ModelSpec, Moe, PagedMixer
from tonnage.spec.weights import FLOAT_BYTES, Matrix

# The words that describe a draw, and its result: a token, its logprob and rank, and alternatives with their logprobs.
DRAW_WORDS = 8
MAX_ALTERNATIVES = 32
RESULT_WORDS = 3 + 2 * MAX_ALTERNATIVES

# Attention over split keys keeps this many partial results: a tile of 128 queries for each processor of a large GPU.
_PARTIAL_RESULTS = 128 * 128
# A slab of a quantized matrix, unpacked for cuBLAS. This holds 2,048 rows of 16,384 inputs, enough to fill the GPU.
_UNPACKED_BYTES = 64 * MIB


class GpuScratch:
    def __init__(self, spec: ModelSpec, adapters: Sequence[Matrix] = ()) -> None:
        """`adapters` are stacks beside the model's own, of floats in its dtype, with one choice for each row.

        They set or add to their outputs in place, with no bias, gate or activation, so only their inputs take room.
        """
        self._vocab_size, value_bytes = spec.vocab_size, FLOAT_BYTES[spec.dtype]
        matrices = [weight for weight in spec.weights if isinstance(weight, Matrix)]
        bodies = [branch.body for layer in spec.layers for branch in layer.branches]
        # Routers read the hidden state in fp32, and every branch may add to it from fp32 sums.
        inputs = [matrix.inputs for matrix in matrices] + [width for body in bodies for width in _stack_inputs(body)]
        inputs += [stack.inputs for stack in adapters]
        self._operand_row_bytes = max(4 * spec.hidden_size, value_bytes * max(inputs))
        self._sums_row_bytes = max([4 * spec.hidden_size, *(2 * value_bytes * _gated_width(body) for body in bodies)])
        shapes = [head_shape(body) for body in bodies if isinstance(body, PagedMixer)]
        self._partial_bytes = 4 * _PARTIAL_RESULTS * max((shape.latent or shape.size) + 1 for shape in shapes)
        quantized = [m.outputs * m.inputs * value_bytes for m in matrices if m.quantized and m.count == 1]
        self._unpacked_bytes = min(_UNPACKED_BYTES, max(quantized, default=0))

    def sizes(self, rows: int, logit_rows: int) -> dict[str, int]:
        """`sums` holds, in turn, products before they are finished, attention's partial results, and edited logits."""
        sizes = {
            "operand": rows * self._operand_row_bytes,
            "sums": max(rows * self._sums_row_bytes, self._partial_bytes, 4 * logit_rows * self._vocab_size),
            "draws": 4 * logit_rows * DRAW_WORDS,
            "draw_results": 4 * logit_rows * RESULT_WORDS,
            "logit_edits": 4 * (DRAW_WORDS + 3 * self._vocab_size),
        }
        return sizes | ({"unpacked": self._unpacked_bytes} if self._unpacked_bytes else {})


def _stack_inputs(body: Body) -> Iterator[int]:
    """For each row, over all the members that it goes to."""
    if isinstance(body, LatentAttention):
        yield body.heads * max(body.expand_keys.inputs, body.expand_values.inputs)
    if isinstance(body, Moe):
        yield body.routing.top_k * body.experts.down.inputs
        if any(piece.quantized and piece.quantized.permuted for piece in body.experts.gate_up.pieces):
            yield body.routing.top_k * body.experts.gate_up.inputs  # each expert wants the row in its own order


def _gated_width(body: Body) -> int:
    match body:
        case DenseMlp():
            return body.down.inputs
        case Moe():
            return max(body.routing.top_k * body.experts.down.inputs, _gated_width(body.shared) if body.shared else 0)
        case LinearAttention():
            return body.gate.outputs
    return 0
