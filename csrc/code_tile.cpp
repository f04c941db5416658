#include "code_tile.h"

#include <array>
#include <utility>

namespace TONNAGE_BUILD {
namespace {

// Calls emit(r, v, dot) with the dot products of one block's codes, from `column` on, and each row's operands.
template <Codes C, int Rows, int Vectors, class Emit>
TONNAGE_INLINE void multiply_block(const Operands<C>* rows, const std::byte* block, int column, Emit emit) {
  if constexpr (C == Codes::fp8) {
    Vec dots[Rows][Vectors] = {};
    _Pragma("GCC unroll 2") for (int step = 0; step < kBlock; ++step) {
      Vec values[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        values[v] = widen<Format::fp8_e4m3>(block + step * kBlock + column + v * kLanes);
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec operand = splat(rows[r].values[step]);
        UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = add_product(dots[r][v], values[v], operand);
      }
      asm volatile("" : "+r"(block), "+r"(rows));
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) emit(r, v, dots[r][v]);
    }
  } else {
    constexpr bool kBytes = operand_bits(C) == 8;
    constexpr uint32_t kMask = ((1 << code_bits(C)) - 1) * (kBytes ? 0x01010101 : 0x00010001);
    IntVec dots[Rows][Vectors] = {};
    UNROLL for (int step = 0; step < kBlock; step += 32 / operand_bits(C)) {
      const int shift = code_shift(C, step);
      BitVec codes[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const size_t word = step / word_codes(C) * kBlock + column + v * kLanes;
        codes[v] = (BitVec)(load<ShortVec>(block + word * sizeof(uint32_t)) >> shift);
        if (kBytes || shift + code_bits(C) < 16) codes[v] &= kMask;
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const BitVec operand = load<uint32_t>(rows[r].values + step) - BitVec{};
        UNROLL for (int v = 0; v < Vectors; ++v) {
          dots[r][v] = (kBytes ? add_nibble_products : add_short_products)(dots[r][v], codes[v], operand);
        }
      }
      asm volatile("" : "+r"(block), "+r"(rows));  // load late: an early load would push a sum out of its register
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        emit(r, v, __builtin_convertvector(kBytes ? nibble_total(dots[r][v]) : dots[r][v], Vec));
      }
    }
  }
}

// The registers hold a block's dot products, so the scaled sums stay in L1.
template <Codes C, int Rows>
void multiply(const Tile& tile, const Packed& weight, int first_block) {
  constexpr int kVectors = std::min(kBlock / kLanes, Rows <= 2 ? 4 : 2);
  const int header_bytes = weight.header_bytes(), group_blocks = weight.group_blocks;
  const bool zero_points = weight.zero_points;
  const std::byte* block = tile.blocks.base;
  const std::byte* header = block - first_block % group_blocks * block_bytes(C) - header_bytes;
  int left = group_blocks - first_block % group_blocks;

  const int share_bytes = ceil_div(block_bytes(C) + ceil_div(header_bytes, group_blocks), tile.shares);
  const std::byte* ahead = tile.ahead.base + tile.share * share_bytes * tile.count;
  const auto* rows = reinterpret_cast<const Operands<C>*>(tile.operands);
  float* const sums = tile.sums;
  if (!tile.resume) std::fill_n(sums, Rows * kBlock, 0.0f);

  for (int count = tile.count; count > 0; --count, rows += Rows) {
    for (int line = 0; line < share_bytes; line += 64) prefetch(ahead + line);
    ahead += share_bytes;
    _Pragma("GCC unroll 1") for (int column = 0; column < kBlock; column += kVectors * kLanes) {
      Vec scales[kVectors], zeros[kVectors];
      asm volatile("" : "+r"(rows));  // the rows' scales have no registers to wait in
      multiply_block<C, Rows, kVectors>(rows, block, column, [&](int r, int v, Vec dot) {
        if (r == 0) {
          const std::byte* scale = header + (column + v * kLanes) * sizeof(uint16_t);
          scales[v] = widen<Format::fp16>(scale);
          zeros[v] = zero_points ? widen<Format::fp16>(scale + kScalesBytes) : splat(middle_code(C));
        }
        if constexpr (C != Codes::fp8) dot = (dot - zeros[v] * rows[r].sum) * rows[r].scale;
        float* sum = sums + r * kBlock + column + v * kLanes;
        store(sum, load(sum) + dot * scales[v]);
      });
    }
    block += block_bytes(C);
    if (--left == 0) {
      header = block;
      block += header_bytes;
      left = group_blocks;
    }
  }
}

template <Codes C, int... Rows>
constexpr std::array<CodeTileKernel, kTileRows> kernels(std::integer_sequence<int, Rows...>) {
  return {multiply<C, Rows + 1>...};
}

}  // namespace

CodeTileKernel code_tile_kernel(const Packed& weight, int rows) {
  return with_codes(weight.codes, [&](auto constant) {
    if constexpr (constant() == Codes::fp4) {
      return fp4_tile_kernel(weight.is_nvfp4(), rows);
    } else if constexpr (is_ggml(constant())) {
      return ggml_tile_kernel(weight, rows);
    } else {
      static constexpr auto table = kernels<constant()>(std::make_integer_sequence<int, kTileRows>{});
      return table[rows - 1];
    }
  });
}

}  // namespace TONNAGE_BUILD
