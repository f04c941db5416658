"""Device functions that turn a quantized matrix's codes into weights.

A GPU converts integers to floats at an eighth of its speed, so a code is put under an exponent instead. A product is
bound by the count of these instructions, and so has forms in assembly that take two codes at a time.
"""

import triton
import triton.language as tl

from tonnage.kernels.cuda.numbers import compiles_for, from_e4m3
from tonnage.kernels.torch_weights import SCALE_GAIN

_SCALE_LOSS = tl.constexpr(1 / SCALE_GAIN)


@triton.jit
def load_columns(rows, block, count, COLUMNS: tl.constexpr, WHOLE: tl.constexpr):
    """[row, COLUMNS] from rows of `count` values. No block passes their end if they are WHOLE."""
    columns = (block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return tl.load(rows[:, None] + columns) if WHOLE else tl.load(rows[:, None] + columns, columns < count, 0.0)


@triton.jit
def _load_groups(rows, block, groups, GROUP, RUN, DEPTH, WHOLE):
    """[row, run] in fp32: the scale or the zero of each RUN columns. Those lie within one group."""
    if RUN == GROUP:  # adjacent values, which Triton can fetch ahead
        values = load_columns(rows, block, groups, DEPTH // RUN, WHOLE)
    else:
        group = ((block * DEPTH + RUN * tl.arange(0, DEPTH // RUN)) // GROUP)[None, :]
        values = tl.load(rows[:, None] + group, group < groups, 0.0)
    return values.to(tl.float32)


@triton.jit
def _spread(runs, RUN: tl.constexpr):
    """From [row, run] to [row, column], or to what broadcasts to that."""
    if runs.shape[1] > 1:
        columns = runs[:, :, None].broadcast_to(runs.shape[0], runs.shape[1], RUN)
        spread = columns.reshape(runs.shape[0], runs.shape[1] * RUN)
    else:
        spread = runs
    return spread


@triton.constexpr_function
def _scale_nibbles(is_bf16):
    """From a byte, and a slope and an intercept in one word, to two weights. The codes are first centred exactly."""
    kind, exponent, one, middle = ("bf16", 0x4300, 0x3F80, 0xC308) if is_bf16 else ("f16", 0x6400, 0x3C00, 0xE408)
    return f"""{{
        .reg .b32 pair, a, b; .reg .b16 slope, intercept;
        mul.lo.u32 pair, $2, 0x1001; lop3.b32 pair, pair, 0x000F000F, {exponent * 0x10001}, 0xEA;
        mov.b32 a, {one * 0x10001}; mov.b32 b, {middle * 0x10001}; fma.rn.{kind}x2 pair, pair, a, b;
        mov.b32 {{slope, intercept}}, $3; mov.b32 a, {{slope, slope}}; mov.b32 b, {{intercept, intercept}};
        fma.rn.{kind}x2 pair, pair, a, b; mov.b32 {{$0, $1}}, pair;
    }}"""


@triton.jit
def _from_int4(pairs, slope, zero, TYPE: tl.constexpr, RUN: tl.constexpr):
    if TYPE.primitive_bitwidth == 16 and compiles_for(80):
        joining: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if TYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
        line = tl.inline_asm_elementwise(joining, "=r,r,r", [slope, slope * (8 - zero)], tl.int32, True, 1)
        line = _spread(line, RUN // 2)
        scaling: tl.constexpr = _scale_nibbles(TYPE.is_bf16())
        low, high = tl.inline_asm_elementwise(scaling, "=h,=h,r,r", [pairs, line], (tl.int16, tl.int16), True, 1)
        weights = tl.interleave(low, high).to(TYPE, bitcast=True)
    else:
        bits = tl.interleave(pairs << 19 & 0x780000 | 0x41800000, pairs << 15 & 0x780000 | 0x41800000)
        weights = bits.to(tl.float32, bitcast=True) * _spread(slope, RUN) + _spread(-slope * (zero + 16), RUN)
    return weights.to(TYPE)


@triton.jit
def _from_int8(rows, block, row_bytes, slope, zero, TYPE, RUN, DEPTH, WHOLE):
    if TYPE.primitive_bitwidth == 16 and compiles_for(80):
        pairs = load_columns(rows.to(tl.pointer_type(tl.uint16)), block, row_bytes // 2, DEPTH // 2, WHOLE)
        placing: tl.constexpr = "prmt.b32 $0, $2, 0x47000000, 0x7404; prmt.b32 $1, $2, 0x47000000, 0x7414;"
        low, high = tl.inline_asm_elementwise(placing, "=&r,=&r,r", [pairs.to(tl.int32)], (tl.int32, tl.int32), True, 1)
        bits, excess = tl.interleave(low, high), 32768
    else:
        bits, excess = load_columns(rows, block, row_bytes, DEPTH, WHOLE).to(tl.int32) << 15 | 0x43800000, 256
    return (bits.to(tl.float32, bitcast=True) * _spread(slope, RUN) + _spread(-slope * (zero + excess), RUN)).to(TYPE)


@triton.jit
def load_quantized(
    rows, scales, zeros, lines, block, row_bytes, groups, NUMBER, NATIVE_FP8, GROUP, RUN, TYPE, DEPTH, WHOLE
):  # fmt: skip
    """[row, DEPTH] in TYPE. `rows` point to their codes, and `lines` are their offsets among the scales and zeros."""
    slope = _load_groups(scales + lines, block, groups, GROUP, RUN, DEPTH, WHOLE) * _SCALE_LOSS
    if zeros is not None:
        zero = _load_groups(zeros + lines, block, groups, GROUP, RUN, DEPTH, WHOLE)
    else:
        zero = 8.0 if NUMBER == "int4" else 128.0
    if NUMBER == "int4":
        pairs = load_columns(rows, block, row_bytes, DEPTH // 2, WHOLE)
        weights = _from_int4(pairs.to(tl.int32), slope, zero, TYPE, RUN)
    elif NUMBER == "int8":
        weights = _from_int8(rows, block, row_bytes, slope, zero, TYPE, RUN, DEPTH, WHOLE)
    else:
        codes = from_e4m3(load_columns(rows, block, row_bytes, DEPTH, WHOLE), NATIVE_FP8)
        weights = (codes.to(tl.float32) * _spread(slope, RUN)).to(TYPE)
    return weights
