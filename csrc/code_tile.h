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

template <>
struct Operands<Codes::fp8> {
  float values[kBlock];
};

// The tile's operands are [block][row], as put_code_operands() writes them, and its blocks are adjacent in a panel of
// `weight`, from number `first_block` on.
using CodeTileKernel = void (*)(const Tile& tile, const Packed& weight, int first_block);
CodeTileKernel code_tile_kernel(const Packed& weight, int rows);
CodeTileKernel fp4_tile_kernel(bool is_nvfp4, int rows);

template <Codes C>
TONNAGE_INLINE void put_code_operands(Operands<C>& to, const Vec (&values)[kBlock / kLanes]) {
  if constexpr (C == Codes::fp8) {
    std::memcpy(to.values, values, sizeof values);
  } else {
    // fp4 codes are multiplied as integers up to 12 * 256, and a block's sum must fit in 32 bits.
    constexpr float kLargest = C == Codes::fp4 ? INT32_MAX / (12 * 256 * kBlock) : (1 << (operand_bits(C) - 1)) - 1;
    Vec abs_max = splat(1e-30f), sum{};
    for (const Vec value : values) abs_max = max(max(value, -value), abs_max);
    const float size = max_of(abs_max), factor = kLargest / size;
    for (int v = 0; v < kBlock / kLanes; ++v) {
      const Vec rounded = round(values[v] * factor);
      store_narrow(to.values + v * kLanes, __builtin_convertvector(rounded, IntVec));
      sum += rounded;
    }
    to.sum = sum_of(sum);
    to.scale = size * (1 / (kLargest * kScaleGain)) + 0 * to.sum;  // the scale carries a NaN, which no integer can
  }
}

}  // namespace TONNAGE_BUILD
