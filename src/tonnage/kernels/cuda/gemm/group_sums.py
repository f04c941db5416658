"""The inner loop of a quantized GEMM with few rows, which is bound by the instructions that it spends on each weight.

No weight is scaled. Shifts and masks turn a word of codes into pairs of 16-bit floats, the tensor cores multiply a run
of those by x, and the group's scale and zero are applied to that sum, in fp32. Each warp takes columns of its own.

Nothing passes through shared memory. A sum may take its columns in any order, so each thread loads adjacent codes, and
calls them the columns that the MMA instruction expects of it. For that, the first axis of every load is "by lane":
[eight, warp, row, lane] flattened, as a warp has four lanes for each of eight rows. Triton deals that axis out to the
threads in order. If it did otherwise, the result would be the same, but slower.
"""

import triton
import triton.language as tl

from tonnage.kernels.torch_weights import SCALE_GAIN

WARPS = 4
_WARPS, _THREADS = tl.constexpr(WARPS), tl.constexpr(32 * WARPS)
_WARP_BYTES = tl.constexpr(64)  # of each row in a turn of the loop: 16 for each lane
_SCALE_LOSS = tl.constexpr(1 / SCALE_GAIN)
BOTH = tl.constexpr(0x10001)  # a factor that repeats 16 bits in both halves of a word
# A small float's code in a bf16's fields is up to 2^126 too small. With x this much larger, products stay normal.
_X_GAIN = tl.constexpr(2.0**64)


@triton.jit
def by_lane(rows):
    """Each row's value for all of its threads. Triton forgets an alignment here, so apply strides afterwards."""
    rows = rows.reshape(rows.shape[0] // 8, 8)[:, None, :, None]
    return rows.broadcast_to(rows.shape[0], _WARPS, 8, 4).reshape(rows.shape[0] * _THREADS)


@triton.jit
def run_and_lane(block, index, RUNS: tl.constexpr, COUNT: tl.constexpr):
    """By lane: which run of columns its warp takes, and which quarter of that it takes itself."""
    thread = tl.multiple_of(tl.max_contiguous(tl.arange(0, COUNT), 1), 1)  # or one would load its neighbours' values
    return (thread // 32 % _WARPS + block * _WARPS) * RUNS + index, thread % 4


@triton.jit
def mma_operand(values, RUN: tl.constexpr):
    """From [by lane, ...] to [warp, row, column]. The MMA takes four columns from each lane in turn."""
    eights: tl.constexpr = values.shape[0] // _THREADS
    values = values.reshape(eights, _WARPS, 8, 4, RUN // 16, 4)
    return values.permute(1, 0, 2, 4, 3, 5).reshape(_WARPS, eights * 8, RUN)


@triton.jit
def _weights(pairs, TYPE: tl.constexpr, RUN: tl.constexpr):
    return mma_operand(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), RUN).to(TYPE, bitcast=True)


@triton.jit
def _shifted(words, BITS: tl.constexpr):
    """The words, shifted so that each pair of codes in turn lies at the bottom of the two halves."""
    if BITS == 4:
        shifted = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    else:
        shifted = tl.join(words, words >> 8)
    return shifted


@triton.jit
def _load(rows, first, count, live, ITEMS: tl.constexpr, WHOLE: tl.constexpr):
    """[by lane, ITEMS], from `first` on, in rows of `count` items. Without `live`, all rows are read."""
    item = first[:, None] + tl.arange(0, ITEMS)[None, :]
    if live is None:
        items = tl.load(rows[:, None] + item) if WHOLE else tl.load(rows[:, None] + item, item < count, 0)
    else:
        items = tl.load(rows[:, None] + item, live[:, None] if WHOLE else live[:, None] & (item < count), 0.0)
    return items


@triton.jit
def load_x(vectors, first, inputs, live, CODES: tl.constexpr, RUN: tl.constexpr, WHOLE: tl.constexpr):
    """[warp, column, vector], with the columns of each word in the order of `_shifted`: 0, 4, 1, 5... of 8 codes."""
    x = _load(vectors, first, inputs, live, 8, WHOLE)  # 16 bytes at a time, or Triton would share them among lanes
    if RUN == 128:
        x = tl.join(x, _load(vectors, first + 16, inputs, live, 8, WHOLE))
        second = _load(vectors, first + 8, inputs, live, 8, WHOLE)
        x = tl.join(x, tl.join(second, _load(vectors, first + 24, inputs, live, 8, WHOLE))).permute(0, 2, 3, 1)
    elif RUN == 64:
        x = tl.join(x, _load(vectors, first + 8, inputs, live, 8, WHOLE)).permute(0, 2, 1)
    low, high = x.reshape(vectors.shape[0], RUN // 4 // CODES, 2, CODES // 2).permute(0, 1, 3, 2).split()
    return mma_operand(tl.join(low, high), RUN).permute(0, 2, 1)  # after a join, Triton takes four columns at a time


@triton.jit
def _for_sums(values, VECTORS: tl.constexpr):
    """From each row's scale or zero, by lane, to [warp, row, vector]."""
    eights: tl.constexpr = values.shape[0] // _THREADS
    values = values.reshape(eights, _WARPS, 8, 4)[:, :, :, None, :, None]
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
    sums = tl.dot(_weights(codes & (0x7F if in_two else 2 * middle - 1) * BOTH | exponent, x.dtype, RUN), x, start)
    if in_two:
        sums = tl.dot(_weights(codes & 0x80 * BOTH | exponent, x.dtype, RUN), x, sums)
    if zero is not None:
        sums += (zero.to(tl.float32) - middle) * (start * (1 / excess))
    return sums


@triton.jit
def _sum_floats(codes, x, BITS: tl.constexpr, RUN: tl.constexpr):
    """The sums of code * x, for E2M1 or E4M3, too small by the factor that `_float_gain` gives."""
    is_bf16: tl.constexpr = x.dtype.is_bf16()
    shift: tl.constexpr = (7 if is_bf16 else 10) - (1 if BITS == 4 else 3)  # lines the mantissas up
    sign, size = codes >> (BITS - 1) & BOTH, codes & ((1 << (BITS - 1)) - 1) * BOTH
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
    WORDS: tl.constexpr = RUN // CODES // 4  # of a run, for each lane
    RUNS: tl.constexpr = _WARP_BYTES * 8 // BITS // RUN  # that a warp takes in a turn
    OUTPUTS: tl.constexpr = weight_rows.shape[0] // _THREADS * 8
    VECTORS: tl.constexpr = vectors.shape[0] // _THREADS * 8
    word_rows = weight_rows.to(tl.pointer_type(tl.int32))
    # A mask and an exponent take one instruction only if one of them is in a register. This zero hides the constant.
    exponent = (0x4300 if vectors.dtype.element_ty.is_bf16() else 0x6400) * BOTH + (end_block >> 31)

    total = tl.zeros((_WARPS, OUTPUTS, VECTORS), tl.float32)
    for block in tl.range(first_block, end_block, num_stages=1):
        for index in tl.static_range(RUNS):
            run, lane = run_and_lane(block, index, RUNS, weight_rows.shape[0])
            words = _load(word_rows, (4 * run + lane) * WORDS, row_bytes // 4, None, WORDS, WHOLE)
            x_run, x_lane = run_and_lane(block, index, RUNS, vectors.shape[0])
            x = load_x(vectors, (4 * x_run + x_lane) * (RUN // 4), inputs, live, CODES, RUN, WHOLE)
            group = run // (GROUP // RUN)
            if not WHOLE:  # past a row's end, x is zero, so any of its scales will do
                group = tl.minimum(group, groups - 1)
            scale = _for_sums(tl.load(scales + lines + group), VECTORS)
            if NUMBER == "int4" or NUMBER == "int8":
                zero = _for_sums(tl.load(zeros + lines + group), VECTORS) if zeros is not None else None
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
