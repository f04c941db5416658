// Number formats, and the block: the one layout in which weights, keys and values are all stored.
//
// A block holds 32 x 32 values: 32 steps along the axis that a GEMM sums over, for 32 of its outputs (columns).
// Columns are adjacent, so one vector feeds kLanes outputs and no GEMM needs a horizontal sum. In bf16, steps
// 2i and 2i + 1 of a column share a 32-bit word, which is what vdpbf16ps takes, and what a shift and a mask unpack.
#pragma once

#include <type_traits>

#include "simd.h"

namespace TONNAGE_BUILD {

constexpr int kBlock = 32;

enum class Format { bf16, fp16, fp32, fp8_e4m3, fp8_e5m2, int8 };

constexpr int value_bytes(Format format) {
  return format == Format::fp32 ? 4 : format == Format::bf16 || format == Format::fp16 ? 2 : 1;
}

constexpr int block_bytes(Format format) { return kBlock * kBlock * value_bytes(format); }

template <Format F>
using Bits = std::conditional_t<value_bytes(F) == 4, uint32_t,
                                std::conditional_t<value_bytes(F) == 2, uint16_t, uint8_t>>;

// Calls body(constant), where `constant()` is the format at compile time.
template <class Body>
TONNAGE_INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::bf16: return body(std::integral_constant<Format, Format::bf16>{});
    case Format::fp16: return body(std::integral_constant<Format, Format::fp16>{});
    case Format::fp8_e4m3: return body(std::integral_constant<Format, Format::fp8_e4m3>{});
    case Format::fp8_e5m2: return body(std::integral_constant<Format, Format::fp8_e5m2>{});
    case Format::int8: return body(std::integral_constant<Format, Format::int8>{});
    default: return body(std::integral_constant<Format, Format::fp32>{});
  }
}

// The place of a value in a run of blocks, counted in values.
template <Format F>
constexpr size_t place(size_t step, int column) {
  return F == Format::bf16 ? step / 2 * 2 * kBlock + column * 2 + step % 2 : step * kBlock + column;
}

// Rounds to a small float, ties to even; what is beyond `largest` becomes that. A NaN stays one.
template <int ExponentBits, int MantissaBits>
TONNAGE_INLINE uint32_t to_small_float(float value, float largest) {
  constexpr int kBias = (1 << (ExponentBits - 1)) - 1, kDropped = 23 - MantissaBits;
  constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31 << (ExponentBits + MantissaBits);
  if (std::isnan(value)) return (1 << (ExponentBits + MantissaBits)) - 1;
  const float size = std::min(largest, std::fabs(value));
  if (size < kSmallestNormal) return sign | uint32_t(std::lrint(size * ((1 << MantissaBits) / kSmallestNormal)));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - ((127 - kBias) << 23);
  return sign | (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

template <Format F>
TONNAGE_INLINE Bits<F> encode(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if constexpr (F == Format::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  else if constexpr (F == Format::fp16) return to_small_float<5, 10>(value, 65504);
  else if constexpr (F == Format::fp8_e4m3) return to_small_float<4, 3>(value, 448);
  else if constexpr (F == Format::fp8_e5m2) return to_small_float<5, 2>(value, 57344);
  else if constexpr (F == Format::int8) return std::lrint(value);
  else return bits;
}

// widen() gives e4m3 values divided by this: it reuses the fp16 conversion, whose exponent has another bias.
constexpr float widening_scale(Format format) { return format == Format::fp8_e4m3 ? 256 : 1; }

// kLanes adjacent values, as floats.
template <Format F>
TONNAGE_INLINE Vec widen(const void* from) {
  if constexpr (F == Format::bf16) return first_of_pair(__builtin_convertvector(load<HalfVec>(from), BitVec));
  else if constexpr (F == Format::fp16) return from_fp16(load<HalfVec>(from));
  else if constexpr (F == Format::fp8_e4m3) return from_fp16(bytes_to_halves(from) << 7 & 0xbfff);
  else if constexpr (F == Format::fp8_e5m2) return from_fp16(bytes_to_halves(from) << 8);
  else if constexpr (F == Format::int8) return __builtin_convertvector(bytes_to_ints(from), Vec);
  else return load(from);
}

template <Format F>
TONNAGE_INLINE float decode(Bits<F> bits) {
  if constexpr (F == Format::bf16) return std::bit_cast<float>(uint32_t(bits) << 16);
  const Bits<F> lanes[kLanes] = {bits};
  return widen<F>(lanes)[0] * widening_scale(F);
}

}  // namespace TONNAGE_BUILD
