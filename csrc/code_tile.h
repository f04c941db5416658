// The inner loop for quantized weights: a few rows times a run of blocks of codes.
//
// Integer and fp4 codes meet integer operands, each row's scaled block by block. fp8 codes are widened, and meet the
// rows as they are.
#pragma once

#include "packed.h"
#include "tile.h"

namespace TONNAGE_BUILD {

// A row's 32 steps.
template <Codes C>
struct Operands {
  std::conditional_t<operand_bits(C) == 8, int8_t, int16_t> values[kBlock];
  float scale, sum;  // the sum of the values, for the zero points
};

// In 16 bits, each four steps lie in the order 0, 2, 1, 3, as a mask and a shift leave a word's bytes.
template <Codes C>
  requires(is_ggml(C))
struct Operands<C> {
  std::conditional_t<operand_bits(C) == 8, int8_t, int16_t> values[kBlock];
  float scale, minus_sum, minus_first_sum;  // the sums are scaled; the last is of the first 16 steps
};

template <>
struct Operands<Codes::fp8> {
  float values[kBlock];
};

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

template <Codes C>
TONNAGE_INLINE void put_code_operands(Operands<C>& to, const Vec (&values)[kBlock / kLanes]) {
  if constexpr (C == Codes::fp8) {
    std::memcpy(to.values, values, sizeof values);
  } else {
    constexpr float kLargest = largest_operand(C);
    Vec abs_max = splat(1e-30f), sum{}, first_sum{};
    for (const Vec value : values) abs_max = max(max(value, -value), abs_max);
    const float size = max_of(abs_max), factor = kLargest / size;
    UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
      const Vec rounded = round(values[v] * factor), ordered = C == Codes::ggml ? evens_first(rounded) : rounded;
      store_narrow(to.values + v * kLanes, __builtin_convertvector(ordered, IntVec));
      sum += rounded;
      if (v * kLanes < kBlock / 2) first_sum = sum;
    }
    if constexpr (is_ggml(C)) {  // the sum carries a NaN, which no integer can
      to.scale = size * (1 / kLargest);
      to.minus_sum = -to.scale * sum_of(sum);
      to.minus_first_sum = C == Codes::ggml ? -to.scale * sum_of(first_sum) : 0;
    } else {
      to.sum = sum_of(sum);
      to.scale = size * (1 / (kLargest * kScaleGain)) + 0 * to.sum;  // here the scale does
    }
  }
}

}  // namespace TONNAGE_BUILD
