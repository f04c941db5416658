#include "code_tile.h"

#include <array>
#include <utility>

namespace TONNAGE_BUILD {
namespace {

#if defined(TONNAGE_VNNI) || defined(TONNAGE_EMULATE)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// Calls emit(r, v, dot) with the dot products of a span of `Count` blocks, from `column` on, and each row's operands.
template <Codes C, int Count, int Rows, int Vectors, class Emit>
TONNAGE_INLINE void multiply_span(const Operands<C>* rows, const std::byte* block, int column, Emit emit) {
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
    // VNNI takes four or five cycles to add a product, so a few sums are each made in several parts.
    constexpr int kParts = kHasVnni && !kBytes ? std::max(1, 8 / (Rows * Vectors)) : 1;
    IntVec dots[kParts][Rows][Vectors] = {};
    block += column * sizeof(uint32_t);
    _Pragma("GCC unroll 32") for (int step = 0; step < Count * kBlock; step += 32 / operand_bits(C)) {
      const int shift = code_shift(C, step);
      BitVec codes[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const size_t word = step / word_codes(C) * kBlock + v * kLanes;
        codes[v] = (BitVec)(load<ShortVec>(block + word * sizeof(uint32_t)) >> shift);
        if (kBytes || shift + code_bits(C) < 16) codes[v] &= kMask;
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        const BitVec operand = load<uint32_t>(rows[step / kBlock * Rows + r].values + step % kBlock) - BitVec{};
        UNROLL for (int v = 0; v < Vectors; ++v) {
          IntVec& dot = dots[step / 2 % kParts][r][v];
          dot = (kBytes ? add_nibble_products : add_short_products)(dot, codes[v], operand);
        }
      }
      asm volatile("" : "+r"(block), "+r"(rows));  // load late: an early load would push a sum out of its register
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        IntVec dot = dots[0][r][v];
        UNROLL for (int part = 1; part < kParts; ++part) dot += dots[part][r][v];
        emit(r, v, __builtin_convertvector(kBytes ? nibble_total(dot) : dot, Vec));
      }
    }
  }
}

// The registers hold a span's dot products, so the scaled sums stay in L1.
template <Codes C, int Count, int Rows>
TONNAGE_INLINE void add_span(float* sums, const Operands<C>* rows, const std::byte* block, const std::byte* header,
                             bool zero_points) {
  constexpr int kVectors = std::min(kBlock / kLanes, Rows <= 2 ? 4 : 2);
  for (int column = 0; column < kBlock; column += kVectors * kLanes) {
    Vec scales[kVectors], zeros[kVectors];
    // The rows' scales and sums have no registers to wait in, and this loop is too long to unroll.
    asm volatile("" : "+r"(rows), "+r"(sums));
    if constexpr (kVectors * kLanes < kBlock) asm volatile("" : "+r"(column));
    multiply_span<C, Count, Rows, kVectors>(rows, block, column, [&](int r, int v, Vec dot) {
      if (r == 0) {
        const std::byte* scale = header + (column + v * kLanes) * sizeof(uint16_t);
        scales[v] = widen<Format::fp16>(scale);
        zeros[v] = zero_points ? widen<Format::fp16>(scale + kScalesBytes) : splat(middle_code(C));
      }
      float* sum = sums + column + r * kBlock + v * kLanes;
      store(sum, add_scaled(load(sum), dot, scales[v], zeros[v], rows[(Count - 1) * Rows + r]));
    });
  }
}

template <Codes C, int Rows>
void multiply(const Tile& tile, const Packed& weight, int first_block) {
  const int header_bytes = weight.header_bytes(), group_blocks = weight.group_blocks, span = span_blocks(weight);
  const bool zero_points = weight.zero_points;
  const std::byte* block = tile.blocks.base;
  const std::byte* header = block - first_block % group_blocks * block_bytes(C) - header_bytes;
  int left = group_blocks - first_block % group_blocks;

  Prefetcher prefetcher(tile, tile.ahead_bytes);
  const auto* rows = reinterpret_cast<const Operands<C>*>(tile.operands);
  float* const sums = tile.sums;
  if (!tile.resume) std::fill_n(sums, Rows * kBlock, 0.0f);

  for (int remaining = tile.count; remaining > 0;) {
    const int count = max_span_blocks(C) > 1 ? std::min(span, remaining) : 1;
    for (int i = 0; i < count; ++i) prefetcher.step();
    if (count == 1) add_span<C, 1, Rows>(sums, rows, block, header, zero_points);
    else add_span<C, max_span_blocks(C), Rows>(sums, rows, block, header, zero_points);
    remaining -= count;
    rows += count * Rows;
    block += count * block_bytes(C);
    left -= count;
    if (left == 0) {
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
