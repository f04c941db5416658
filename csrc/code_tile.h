// The inner loop for quantized weights: a few rows times a run of blocks of codes.
//
// Integer and fp4 codes meet integer operands, each row's scaled span by span. fp8 codes are widened, and meet the
// rows as they are.
#pragma once

#include "packed.h"
#include "tile.h"

namespace TONNAGE_BUILD {

// A span is the adjacent blocks whose operands share a scale: two, if their weights do and the sums have room for both.
// That halves the work of scaling. A row's last span may be short.
constexpr int max_span_blocks(Codes codes) { return codes == Codes::int4 || codes == Codes::int8 ? 2 : 1; }
inline int span_blocks(const Packed& weight) {
  return weight.group_blocks % 2 == 0 || weight.groups() == 1 ? max_span_blocks(weight.codes) : 1;
}

// A row's 32 steps.
template <Codes C>
struct Operands {
  std::conditional_t<operand_bits(C) == 8, int8_t, int16_t> values[kBlock];
  float scale, sum;  // the sum is of its span's values so far, for the zero points
};

// In 16 bits, each four steps lie in the order 0, 2, 1, 3, as a mask and a shift leave a word's bytes.
template <Codes C>
  requires(is_ggml(C))
struct Operands<C> {
  std::conditional_t<operand_bits(C) == 8, int8_t, int16_t> values[kBlock];
  float scale, minus_sum;  // the sum is scaled
  int32_t half_sums[2];    // of each 16 values; only in 16 bits
};

template <>
struct Operands<Codes::fp8> {
  float values[kBlock];
};

// A block whose decoding many rows share: its weights as integers, in a line for each word of operands, and its scales.
struct alignas(64) UnpackedBlock {
  float scale[kBlock], offset[kBlock], first_offset[kBlock];  // as in ggml::Scales; else `offset` is the zero point
  uint32_t words[kBlock / 2][kBlock];
};

// So many are unpacked at a time: one ggml struct of 256 weights. They stay in L1.
constexpr int kUnpackedBlocks = 8;

// Adds a span's dot product to a sum. Every kernel does it here, so a row's result is the same in all of them.
template <Codes C>
TONNAGE_INLINE Vec add_scaled(Vec sum, Vec dot, Vec scale, Vec offset, const Operands<C>& row) {
  if constexpr (is_ggml(C)) return add_product(add_product(sum, dot, scale * row.scale), offset, splat(row.minus_sum));
  else if constexpr (C == Codes::fp8) return sum + dot * scale;
  else return sum + (dot - offset * row.sum) * row.scale * scale;
}

// The tile's operands are [block][row], as put_code_operands() writes them, and its blocks are adjacent in a panel of
// `weight`, from number `first_block` on.
using CodeTileKernel = void (*)(const Tile& tile, const Packed& weight, int first_block);
CodeTileKernel code_tile_kernel(const Packed& weight, int rows);
CodeTileKernel fp4_tile_kernel(bool is_nvfp4, int rows);
CodeTileKernel ggml_tile_kernel(const Packed& weight, int rows);

// The largest operand: a block's sum must fit in 32 bits, and fp4's weights reach 12 * 256, and Q6_K's 32 * 128.
constexpr int largest_operand(Codes codes) {
  if (codes == Codes::fp4) return INT32_MAX / (12 * 256 * kBlock);
  if (codes == Codes::ggml) return INT32_MAX / (32 * 128 * kBlock);
  return (1 << (operand_bits(codes) - 1)) - 1;
}

using BlockValues = Vec[kBlock / kLanes];

// Rounds a row's values for a span of `count` blocks, to operands that lie `stride` apart.
template <Codes C>
TONNAGE_INLINE void put_code_operands(Operands<C>* to, int stride, const BlockValues* blocks, int count) {
  if constexpr (C == Codes::fp8) {
    std::memcpy(to->values, blocks, sizeof(BlockValues));
  } else {
    constexpr float kLargest = largest_operand(C);
    Vec abs_max = splat(1e-30f), sum{}, first_sum{};
    for (int block = 0; block < count; ++block) {
      for (const Vec value : blocks[block]) abs_max = max(max(value, -value), abs_max);
    }
    const float size = max_of(abs_max), factor = kLargest / size;
    for (int block = 0; block < count; ++block, to += stride) {
      UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
        const Vec rounded = round(blocks[block][v] * factor);
        const Vec ordered = C == Codes::ggml ? evens_first(rounded) : rounded;
        store_narrow(to->values + v * kLanes, __builtin_convertvector(ordered, IntVec));
        sum += rounded;
        if (v * kLanes < kBlock / 2) first_sum = sum;
      }
      if constexpr (is_ggml(C)) {  // the sum carries a NaN, which no integer can
        to->scale = size * (1 / kLargest);
        to->minus_sum = -to->scale * sum_of(sum);
        if constexpr (C == Codes::ggml) {
          to->half_sums[0] = std::lrint(sum_of(first_sum));
          to->half_sums[1] = std::lrint(sum_of(sum - first_sum));
        }
      } else {
        to->sum = sum_of(sum);
        to->scale = size * (1 / (kLargest * kScaleGain)) + 0 * to->sum;  // here the scale does
      }
    }
  }
}

}  // namespace TONNAGE_BUILD
