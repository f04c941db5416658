"""Device functions that turn ggml's blocks into weights. layout.py describes the units and planes that they read.

Every type is weight = slope * value - minimum, with a slope and a minimum for each unit or each half of one. A thread
takes whole units, so it loads its codes 16 bytes at a time, and no two threads decode the same scale.

`planes` points to one matrix, `total` is the units in each of its planes, `line` is the number of a row's first unit,
and `unit` counts from there.
"""

import triton
import triton.language as tl

from tonnage.kernels.cuda.gemm.group_sums import BOTH, WARPS, load_x, mma_operand, run_and_lane

_WARPS = tl.constexpr(WARPS)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # in a sum with this, an fp32's last bit is worth 1


@triton.constexpr_function
def is_ggml(number):
    return _code_bits(number) > 0


@triton.constexpr_function
def _code_bits(number):
    """0 if it is no ggml type. The tables are inside these functions, since Triton's cache sees only source."""
    k_types = {"q2_k": 2, "q3_k": 3, "q4_k": 4, "q5_k": 5, "q6_k": 6}
    return {"q4_1": 4, "q5_0": 5, "q5_1": 5, "iq4_nl": 4, "iq4_xs": 4, **k_types}.get(number, 0)


@triton.constexpr_function
def _zero(number):
    """What is subtracted from a code."""
    return {"q5_0": 16, "q3_k": 4, "q6_k": 32, "iq4_nl": 8, "iq4_xs": 8}.get(number, 0)


@triton.constexpr_function
def _scale_bits(number):
    """What a unit has in its block's head. With none, the unit is a whole block."""
    return {"q2_k": 16, "q3_k": 12, "q4_k": 12, "q5_k": 12, "q6_k": 16, "iq4_xs": 6}.get(number, 0)


@triton.constexpr_function
def _has_min(number):
    return number in ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k")


@triton.jit
def _load_words(plane, line, unit, COUNT: tl.constexpr):
    """A tuple of each unit's COUNT words."""
    first = plane.to(tl.pointer_type(tl.int32)) + line.to(tl.int64) * COUNT + unit * COUNT
    if COUNT == 1:
        words = (tl.load(first),)
    elif COUNT == 2:
        first_word, second_word = tl.load(first[:, None] + tl.arange(0, 2)[None, :]).split()
        words = first_word, second_word  # type: ignore[assignment]
    else:
        even, odd = tl.load(first[:, None] + tl.arange(0, 4)[None, :]).reshape(line.shape[0], 2, 2).split()
        first_word, third_word = even.split()
        second_word, fourth_word = odd.split()
        words = first_word, second_word, third_word, fourth_word  # type: ignore[assignment]
    return words


@triton.jit
def _pairs(words, exponent, BITS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Pairs of codes FIRST, FIRST + STEP and so on, each code at the bottom of half a word, under the `exponent`."""
    if STEP < 16:
        pairs = tl.join(
            _pairs(words, exponent, BITS, FIRST, 2 * STEP), _pairs(words, exponent, BITS, FIRST + STEP, 2 * STEP)
        )
    else:
        WORD: tl.constexpr = FIRST * BITS // 16
        LEFT: tl.constexpr = 16 - FIRST * BITS % 16  # of that half-word's bits, from the code on
        pairs = words[WORD] >> (16 - LEFT) & ((1 << (BITS if BITS < LEFT else LEFT)) - 1) * BOTH | exponent
        if LEFT < BITS:
            pairs |= words[WORD + 1] << LEFT & ((1 << BITS) - (1 << LEFT)) * BOTH
    return pairs


@triton.jit
def _load_codes(planes, total, line, unit, exponent, NUMBER: tl.constexpr):
    """[unit, 32] of 16 bits: each code under the `exponent`."""
    BITS: tl.constexpr = _code_bits(NUMBER)
    WIDE: tl.constexpr = 4 if BITS >= 4 else 2
    words = _load_words(planes, line, unit, WIDE)
    if BITS > WIDE:
        words = words + _load_words(planes + total * (4 * WIDE), line, unit, BITS - WIDE)
    pairs = _pairs(words, exponent, BITS, 0, 1)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(line.shape[0], 32)


@triton.jit
def _as_float(field, ZERO: tl.constexpr):
    """field - ZERO. A GPU converts integers to floats at an eighth of its speed, so it is put under an exponent."""
    return (field | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _load_head(heads, line, unit, NUMBER: tl.constexpr):
    """A word that starts with the unit's own scales, and one with its block's fp16 factors.

    No load takes single bytes, or Triton would lay the MMA's operands out for bytes, and shuffle every weight.
    """
    BITS: tl.constexpr = _scale_bits(NUMBER)  # which is also the bytes of a block's eight units
    UNITS: tl.constexpr = 8 if BITS else 1
    HALVES: tl.constexpr = BITS // 2 + (2 if _has_min(NUMBER) else 1)  # a head's 16-bit items
    at = unit % 8 * BITS
    if HALVES == 8:  # the whole head in one load
        first, second, third, factors = _load_words(heads, line // 8, unit // 8, 4)
        own = _bits_from(tl.where(at < 32, first, second), tl.where(at < 32, second, third), at - (at >= 32) * 32)
    elif HALVES == 4:
        first, second = _load_words(heads, line // 8, unit // 8, 2)
        own, factors = _bits_from(first, second, at), second >> 16
    else:
        head = heads.to(tl.pointer_type(tl.uint16)) + (line // UNITS).to(tl.int64) * HALVES + unit // UNITS * HALVES
        if _has_min(NUMBER):
            factors = tl.load((head + BITS // 2).to(tl.pointer_type(tl.int32)))
        else:
            factors = tl.load(head + BITS // 2).to(tl.int32)
        own = tl.load(head + at // 16).to(tl.int32) if BITS else at
        if BITS % 16:
            own = (own | tl.load(head + at // 16 + 1).to(tl.int32) << 16) >> at % 16
    return own, factors


@triton.jit
def _bits_from(low, high, at):
    return ((high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)) >> at.to(tl.int64)).to(tl.int32)


@triton.jit
def _load_scales(planes, total, line, unit, NUMBER: tl.constexpr):
    """The slopes and the minimums in fp32, as [unit, 1 or 2 parts, 1]. A type without minimums gets zeros."""
    own, factors = _load_head(planes + total * (4 * _code_bits(NUMBER)), line, unit, NUMBER)
    d = factors.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)[:, None]
    d_min = (factors >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)[:, None]
    if NUMBER == "q2_k":
        halves = tl.join(own, own >> 8)
        slope, minimum = d * _as_float(halves & 15, 0), d_min * _as_float(halves >> 4 & 15, 0)
    elif NUMBER == "q4_k" or NUMBER == "q5_k":
        slope, minimum = d * _as_float(own & 63, 0)[:, None], d_min * _as_float(own >> 6 & 63, 0)[:, None]
    elif NUMBER == "q4_1" or NUMBER == "q5_1":
        slope, minimum = d, -d_min
    else:
        if NUMBER == "q3_k":
            slope = d * _as_float(tl.join(own, own >> 6) & 63, 32)
        elif NUMBER == "q6_k":  # its scales are signed bytes
            slope = d * _as_float(tl.join(own, own >> 8) & 255 ^ 128, 128)
        elif NUMBER == "iq4_xs":
            slope = d * _as_float(own & 63, 32)[:, None]
        else:
            slope = d
        minimum = tl.zeros_like(slope)
    return slope[:, :, None], minimum[:, :, None]


@triton.jit
def _exact_weights(planes, total, line, unit, NUMBER: tl.constexpr):
    """[unit, part, column] in fp32."""
    slope, minimum = _load_scales(planes, total, line, unit, NUMBER)
    codes = _load_codes(planes, total, line, unit, 0x6400 * BOTH, NUMBER)  # 1024 in fp16, whose last bit is worth 1
    values = (codes.to(tl.float16, bitcast=True) - (1024.0 + _zero(NUMBER))).to(tl.float32)
    if NUMBER == "iq4_nl" or NUMBER == "iq4_xs":
        # In place of a table: this quartic is within 0.49 of each of the type's sixteen integers, from -127 to 113.
        ratio = 11.4264425 + values * (0.0188736836 + values * (0.0817104812 + values * 0.00107254866))
        values = (values * ratio + (_ROUNDER + 1)) - _ROUNDER
    weights = values.reshape(line.shape[0], slope.shape[1], 32 // slope.shape[1]) * slope
    return weights - minimum if _has_min(NUMBER) else weights


@triton.jit
def _extent(outputs, inputs):
    """The units in a row, and in a plane."""
    units = inputs // 32
    return units, (tl.cdiv(outputs, 32) * units).to(tl.int64) * 32


@triton.jit
def load_weights(planes, rows, first, outputs, inputs, NUMBER: tl.constexpr, DEPTH: tl.constexpr):
    """[row, DEPTH] from column `first` on, in fp32, with the file's exact values. A row's last unit repeats past it."""
    units, total = _extent(outputs, inputs)
    line, unit = tl.broadcast((rows * units)[:, None], tl.minimum(first // 32 + tl.arange(0, DEPTH // 32), units - 1))
    weights = _exact_weights(planes, total, line.reshape(line.numel), unit.reshape(unit.numel), NUMBER)
    return weights.reshape(rows.shape[0], DEPTH)


@triton.jit
def _rounded_weights(planes, total, line, unit, exponent, NUMBER: tl.constexpr, TYPE: tl.constexpr):
    """[unit, part, column] in 16 bits, two in each instruction. Slopes and minimums are rounded to that type too.

    Codes are first centred on zero, so that those roundings are no larger than the weights' own.
    """
    MIDDLE: tl.constexpr = 1 << (_code_bits(NUMBER) - 1)
    slope, minimum = _load_scales(planes, total, line, unit, NUMBER)
    codes = _load_codes(planes, total, line, unit, exponent, NUMBER).to(TYPE, bitcast=True)
    values = codes - tl.full((1, 1), (128 if TYPE.is_bf16() else 1024) + MIDDLE, tl.float32).to(TYPE)
    values = values.reshape(line.shape[0], slope.shape[1], 32 // slope.shape[1])
    if _has_min(NUMBER):
        weights = values * slope.to(TYPE) + (slope * MIDDLE - minimum).to(TYPE)
    else:
        weights = values * slope.to(TYPE)
    return weights


@triton.jit
def sum_by_lane(
    planes, rows, vectors, live, first_block, end_block, outputs, inputs, NUMBER: tl.constexpr, WHOLE: tl.constexpr
):
    """[row, vector], over these blocks of columns, for few vectors. If they are WHOLE, none passes a row's end.

    As in group_sums.py, `rows`, the `vectors` and whether those are `live` come `by_lane`, and each thread's weights go
    straight to the MMA instruction. But groups of 16 or 32 columns have too many sums, so the weights are scaled.
    """
    TYPE: tl.constexpr = vectors.dtype.element_ty
    units, total = _extent(outputs, inputs)
    # A mask and an exponent take one instruction only if one of them is in a register. This zero hides the constant.
    exponent = (0x4300 if TYPE.is_bf16() else 0x6400) * BOTH + (end_block >> 31)

    sums = tl.zeros((_WARPS, rows.shape[0] // (4 * _WARPS), vectors.shape[0] // (4 * _WARPS)), tl.float32)
    for block in tl.range(first_block, end_block, num_stages=1):
        run, lane = run_and_lane(block, 0, 1, rows.shape[0])
        unit = 4 * run + lane
        if not WHOLE:  # past a row's end, x is zero, so any of its weights will do
            unit = tl.minimum(unit, units - 1)
        if NUMBER == "iq4_nl" or NUMBER == "iq4_xs":
            weights = _exact_weights(planes, total, rows * units, unit, NUMBER).to(TYPE)
        else:
            weights = _rounded_weights(planes, total, rows * units, unit, exponent, NUMBER, TYPE)
        x_run, x_lane = run_and_lane(block, 0, 1, vectors.shape[0])
        x = load_x(vectors, (4 * x_run + x_lane) * 32, inputs, live, 2, 128, WHOLE)
        sums = tl.dot(mma_operand(weights, 128), x, sums)
    return tl.sum(sums, 0)
