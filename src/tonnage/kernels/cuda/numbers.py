"""Device functions that several kernels use."""

import triton
import triton.language as tl

NATIVE_FP8_ARCHITECTURE = 89
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Any other name leaves x as it is."""
    if ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)"""
    return cap * (2 * sigmoid(2 * x / cap) - 1)


@triton.jit
def from_e4m3(codes, NATIVE: tl.constexpr):
    """Bytes to fp16. Moved into an fp16's fields, a code is 2^8 too small, even if it is subnormal."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        values = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def to_fp8(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """fp32 to the nearest code, ties to even, without leaving the finite ones. A NaN stays one."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (22 - MANTISSA)) - 1) + (bits >> (23 - MANTISSA) & 1)) >> (23 - MANTISSA)
    # Added to this power of two, a subnormal is rounded to whole steps, which land in the lowest bits.
    steps = (size + (1 << (24 - BIAS - MANTISSA)) * 1.0).to(tl.int32, bitcast=True) & 0xFF
    codes = tl.where(size * (1 << (BIAS - 1)) < 1, steps, rounded - ((127 - BIAS) << MANTISSA))
    return tl.where(x == x, codes | tl.where(x < 0, 0x80, 0), 0x7F).to(tl.uint8)


@triton.jit
def find_owner(counts, number):
    """Owner i has the next counts[i] numbers. Returns this one's owner, or len(counts), and its place among them."""
    passed = tl.cumsum(counts, 0) <= number
    return tl.sum(passed.to(tl.int32), 0), number - tl.sum(tl.where(passed, counts, 0), 0)
