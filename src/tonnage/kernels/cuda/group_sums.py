"""The inner loop of a quantized GEMM with few rows, which is bound by the instructions that it spends on each weight.

No weight is scaled. Shifts and masks turn a word of codes into pairs of 16-bit floats, the tensor cores multiply a run
of those by x, and the group's scale and zero are applied to that sum, in fp32. Each warp takes columns of its own.

Nothing passes through shared memory. A sum may take its columns in any order, so each thread loads adjacent codes, and
calls them the columns that the MMA instruction expects of it. For that, all is loaded as [eight, warp, row, lane, ...]:
a warp has four lanes for each of eight rows. If Triton lays it out otherwise, the result is the same, but slower.
"""

import triton
import triton.language as tl

from tonnage.kernels.torch_weights import SCALE_GAIN

WARPS = 4
WARP_BYTES = 64  # of each row in a turn of the loop: 16 for each lane
_WARPS, _WARP_BYTES = tl.constexpr(WARPS), tl.constexpr(WARP_BYTES)
_SCALE_LOSS = tl.constexpr(1 / SCALE_GAIN)
_BOTH = tl.constexpr(0x10001)  # a factor that repeats 16 bits in both halves of a word
# A small float's code in a bf16's fields is up to 2^126 too small. With x this much larger, products stay normal.
_X_GAIN = tl.constexpr(2.0**64)


@triton.jit
def by_lane(rows):
    """From [row] to [eight, 1, row, 1]. Triton forgets an alignment here, so apply strides afterwards."""
    return rows.reshape(rows.shape[0] // 8, 8)[:, None, :, None]


@triton.jit
def _operand(values, RUN: tl.constexpr):
    """From [eight, warp, row, lane, ...] to [warp, row, column]. The MMA takes four columns from each lane in turn."""
    eights: tl.constexpr = values.shape[0]
    values = values.reshape(eights, _WARPS, 8, 4, RUN // 16, 4)
    return values.permute(1, 0, 2, 4, 3, 5).reshape(_WARPS, eights * 8, RUN)


@triton.jit
def _weights(pairs, TYPE: tl.constexpr, RUN: tl.constexpr):
    return _operand(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), RUN).to(TYPE, bitcast=True)


@triton.jit
def _shifted(words, BITS: tl.constexpr):
    """The words, shifted so that each pair of codes in turn lies at the bottom of the two halves."""
    if BITS == 4:
        shifted = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    else:
        shifted = tl.join(words, words >> 8)
    return shifted


@triton.jit
def _load_codes(rows, first, row_bytes, WORDS: tl.constexpr, WHOLE: tl.constexpr):
    """[eight, warp, row, lane, word], from each warp's word `first` on."""
    word = first + tl.arange(0, 4 * WORDS)[None, None, None, :]
    places = tl.max_contiguous(rows + word, (1, 1, 1, WORDS))
    words = tl.load(places) if WHOLE else tl.load(places, 4 * word < row_bytes, 0)
    return words.reshape(rows.shape[0], _WARPS, 8, 4, WORDS)


@triton.jit
def _load_x(vectors, live, first, inputs, CODES: tl.constexpr, RUN: tl.constexpr, WHOLE: tl.constexpr):
    """[warp, column, vector], with the columns of each word in the order of `_shifted`: 0, 4, 1, 5... of 8 codes."""
    eights: tl.constexpr = vectors.shape[0]
    column = (first + tl.arange(0, 4)[None, None, None, :] * (RUN // 4))[None, :, :, :, :, None]
    column += 8 * tl.arange(0, RUN // 32)[:, None, None, None, None, None]
    column += tl.arange(0, 8)[None, None, None, None, None, :]
    inside = live[None, :, :, :, :, None]
    x = tl.load(vectors[None, :, :, :, :, None] + column, inside if WHOLE else inside & (column < inputs), 0.0)
    x = x.permute(1, 2, 3, 4, 0, 5).reshape(eights, _WARPS, 8, 4, RUN // 4 // CODES, 2, CODES // 2)
    low, high = x.permute(0, 1, 2, 3, 4, 6, 5).split()
    return _operand(tl.join(low, high), RUN).permute(0, 2, 1)  # after a join, Triton takes four columns at a time


@triton.jit
def _load_for_sums(lines, VECTORS: tl.constexpr):
    """[warp, row, vector]: each row's scale or zero. Every lane loads its own copy."""
    eights: tl.constexpr = lines.shape[0]
    values = tl.load(lines + tl.zeros((1, 1, 1, 4), tl.int32))[:, :, :, None, :, None]
    values = values.broadcast_to(eights, _WARPS, 8, VECTORS // 8, 4, 2)
    return values.permute(1, 0, 2, 3, 4, 5).reshape(_WARPS, eights * 8, VECTORS)


@triton.jit
def _sum_integers(codes, x, zero, exponent, OUTPUTS: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):
    """The sums of (code - zero) * x. Each code is put under the `exponent`, where a mantissa's last bit is worth 1."""
    is_bf16: tl.constexpr = x.dtype.is_bf16()
    # A byte is too long for a bf16's mantissa. Its top bit, which doubles that power of two, is multiplied apart.
    in_two: tl.constexpr = BITS == 8 and is_bf16
    middle: tl.constexpr = 1 << (BITS - 1)
    excess: tl.constexpr = middle + (256 if in_two else 128 if is_bf16 else 1024)
    start = tl.dot(tl.full((_WARPS, 16, RUN), -excess, tl.float32).to(x.dtype), x)
    start = start[:, None].broadcast_to(_WARPS, OUTPUTS // 16, 16, x.shape[2]).reshape(_WARPS, OUTPUTS, x.shape[2])
    sums = tl.dot(_weights(codes & (0x7F if in_two else 2 * middle - 1) * _BOTH | exponent, x.dtype, RUN), x, start)
    if in_two:
        sums = tl.dot(_weights(codes & 0x80 * _BOTH | exponent, x.dtype, RUN), x, sums)
    if zero is not None:
        sums += (zero.to(tl.float32) - middle) * (start * (1 / excess))
    return sums


@triton.jit
def _sum_floats(codes, x, BITS: tl.constexpr, RUN: tl.constexpr):
    """The sums of code * x, for E2M1 or E4M3, too small by the factor that `_float_gain` gives."""
    is_bf16: tl.constexpr = x.dtype.is_bf16()
    shift: tl.constexpr = (7 if is_bf16 else 10) - (1 if BITS == 4 else 3)  # lines the mantissas up
    sign, size = codes >> (BITS - 1) & _BOTH, codes & ((1 << (BITS - 1)) - 1) * _BOTH
    if is_bf16:
        x = (x.to(tl.float32) * _X_GAIN).to(tl.bfloat16)
    return tl.dot(_weights(sign << 15 | size << shift, x.dtype, RUN), x)


@triton.constexpr_function
def _float_gain(is_bf16, bits):
    """The ratio of the two types' exponent biases, less what x has been given of it."""
    return 2.0 ** ((127 - 64 if is_bf16 else 15) - (1 if bits == 4 else 7))


@triton.jit
def sum_by_group(
    weight_rows, scales, zeros, lines, vectors, live, first_block, end_block, inputs, row_bytes, groups,
    NUMBER: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """[row, vector], over these blocks of columns. If they are WHOLE, none passes a row's end.

    `weight_rows`, their `lines` among the scales, the `vectors` and whether those are `live` all come `by_lane`.
    """
    BITS: tl.constexpr = 8 if NUMBER == "int8" or NUMBER == "fp8" else 4
    CODES: tl.constexpr = 32 // BITS
    RUNS: tl.constexpr = _WARP_BYTES * 8 // BITS // RUN  # that a warp takes in a turn
    OUTPUTS: tl.constexpr = weight_rows.numel
    VECTORS: tl.constexpr = vectors.numel
    word_rows = weight_rows.to(tl.pointer_type(tl.int32))
    warp = tl.max_contiguous(tl.arange(0, _WARPS), 1)[None, :, None, None]  # or one thread would load all warps' scales
    # A mask and an exponent take one instruction only if one of them is in a register. This zero hides the constant.
    exponent = (0x4300 if vectors.dtype.element_ty.is_bf16() else 0x6400) * _BOTH + (end_block >> 31)

    total = tl.zeros((_WARPS, OUTPUTS, VECTORS), tl.float32)
    for block in tl.range(first_block, end_block, num_stages=1):
        for index in tl.static_range(RUNS):
            run = (block * _WARPS + warp) * RUNS + index
            words = _load_codes(word_rows, run * (RUN // CODES), row_bytes, RUN // CODES // 4, WHOLE)
            x = _load_x(vectors, live, run * RUN, inputs, CODES, RUN, WHOLE)
            group = run // (GROUP // RUN)
            if not WHOLE:  # past a row's end, x is zero, so any of its scales will do
                group = tl.minimum(group, groups - 1)
            scale = _load_for_sums(scales + lines + group, VECTORS)
            if NUMBER == "int4" or NUMBER == "int8":
                zero = _load_for_sums(zeros + lines + group, VECTORS) if zeros is not None else None
                sums = _sum_integers(_shifted(words, BITS), x, zero, exponent, OUTPUTS, BITS, RUN)
            else:
                sums = _sum_floats(_shifted(words, BITS), x, BITS, RUN)
            if NUMBER == "mxfp4":
                total += (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * sums
            else:
                total += scale.to(tl.float32) * sums
    result = tl.sum(total, 0)
    if NUMBER == "fp8" or NUMBER == "mxfp4":
        result *= _float_gain(vectors.dtype.element_ty.is_bf16(), BITS)
    return result if NUMBER == "mxfp4" else result * _SCALE_LOSS
