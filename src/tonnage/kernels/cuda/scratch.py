"""The sizes of the GPU kernels' scratch buffers, for the planner. It imports neither torch nor Triton."""

from tonnage.core.sizes import MIB, ceil_div, round_up
from tonnage.kernels.cuda.libraries.sizes import LibrarySizes
from tonnage.spec.lora import lora_matrices
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.buffers import GroupedGemm
from tonnage.spec.weights.tensors import FLOAT_BYTES

# The words of a sample request, and of its result: a token, its logprob and rank, and alternatives with their logprobs.
REQUEST_WORDS = 8
MAX_ALTERNATIVES = 32
RESULT_WORDS = 3 + 2 * MAX_ALTERNATIVES
EDIT_WORDS = 9  # of the header of a row's mask, biases and history
GROUP_TOKENS = 32  # the sampler takes its candidates in groups of this many adjacent tokens
_MAX_CANDIDATE_GROUPS = 128

# Attention over split keys keeps this many partial results: a tile of 128 queries for each processor of a large GPU.
_PARTIAL_RESULTS = 128 * 128
# A slab of a quantized matrix, unpacked for cuBLAS. This holds 2,048 rows of 16,384 inputs, enough to fill the GPU.
_UNPACKED_BYTES = 64 * MIB


class CudaScratchSizes:
    """What a model needs of scratch on a GPU, whatever the size of its steps."""

    def __init__(self, spec: ModelSpec) -> None:
        self._vocab_size, value_bytes = spec.vocab_size, FLOAT_BYTES[spec.dtype]
        # Adapters have one choice for each row, and set or add to their outputs in place, with no bias, gate or
        # activation. So only their inputs take room.
        inputs = [matrix.inputs for matrix in (*spec.gemm_matrices, *lora_matrices(spec, range(len(spec.layers))))]
        inputs += [_operand_width(gemm) for body in spec.bodies for gemm in body.grouped_gemms]
        gated_width = max(body.gated_width for body in spec.bodies)
        # Routers read the hidden state in fp32, and every branch may add to it from fp32 sums.
        self._operand_row_bytes = max(4 * spec.hidden_size, value_bytes * max(inputs))
        self._sums_row_bytes = max(4 * spec.hidden_size, 2 * value_bytes * gated_width)
        shapes = [body.kv_cache.shape for body in spec.bodies if body.kv_cache]
        self._partial_bytes = 4 * _PARTIAL_RESULTS * max((shape.latent or shape.size) + 1 for shape in shapes)
        quantized = [m.outputs * m.inputs * value_bytes for m in spec.matrices if m.quantized and m.count == 1]
        self._unpacked_bytes = min(_UNPACKED_BYTES, max(quantized, default=0))
        self._libraries = LibrarySizes(spec)

    def scratch_bytes(self, rows: int, logit_rows: int) -> dict[str, int]:
        """`sums` holds, in turn, GEMMs' sums, attention's partial results, libraries' inputs and sampled rows."""
        library = self._libraries.need(rows)
        sampling_words = self._vocab_size + summary_words(self._vocab_size)
        own_sums = max(rows * self._sums_row_bytes, self._partial_bytes, 4 * logit_rows * sampling_words)
        sizes = {
            "operand": rows * self._operand_row_bytes,
            "sums": max(own_sums, library.sums),
            "draws": 4 * logit_rows * REQUEST_WORDS,
            "draw_results": 4 * logit_rows * RESULT_WORDS,
            "logit_edits": 4 * (EDIT_WORDS + ceil_div(self._vocab_size, 32) + 3 * self._vocab_size),
        }
        optional = {"unpacked": self._unpacked_bytes, "library_outputs": library.outputs}
        return sizes | {name: size for name, size in optional.items() if size}


def candidate_groups(vocab_size: int) -> int:
    """A power of two: at most a quarter of a row's groups."""
    return min(_MAX_CANDIDATE_GROUPS, 1 << max(1, (vocab_size // GROUP_TOKENS).bit_length() - 3))


def summary_words(vocab_size: int) -> int:
    """For a row of logits: three values for each group, and each candidate group's number and logits."""
    return round_up(3 * ceil_div(vocab_size, GROUP_TOKENS) + candidate_groups(vocab_size) * (1 + GROUP_TOKENS), 16)


def _operand_width(gemm: GroupedGemm) -> int:
    """For each row, over all its choices. They share a vector unless each expert wants it in its own column order."""
    permuted = any(piece.quantized and piece.quantized.permuted for piece in gemm.matrix.pieces)
    return gemm.matrix.inputs if gemm.shares_input and not permuted else gemm.choices * gemm.matrix.inputs
