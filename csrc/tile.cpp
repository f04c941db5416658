#include "tile.h"

#include <array>
#include <utility>

#include "amx_tile.h"
#include "avx2_tile.h"

namespace TONNAGE_BUILD {
namespace {

// Sums `Vectors` vectors of columns from `column` on. Every sum runs through the steps in order, whatever the tile's
// shape, so a row's result does not depend on the rows beside it.
template <Format F, int Rows, int Vectors, bool InAssembly>
TONNAGE_INLINE void multiply_columns(const Tile tile, int column) {
  constexpr int kStepBytes = kBlock * value_bytes(F), kRowBytes = kBlock * operand_bytes(F);
  constexpr int kPasses = kBlock / (Vectors * kLanes);
  constexpr int kPrefetches = Rows > 6 ? 1 : ceil_div(2 * kStepBytes / kPasses, 64);  // cache lines in two steps

  Vec sums[Rows][Vectors];
  float* const out = tile.sums + column;
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = tile.resume ? load(out + r * kBlock + v * kLanes) : Vec{};
  }

  const int shares = tile.shares * kPasses, share = tile.share * kPasses + column / (Vectors * kLanes);
  // A share of scattered blocks is a part of each; a share of adjacent ones is one stretch, which memory serves faster.
  // With a sparse prefetch, the inner loop's own prefetches stay on lines that are cached, which saves it a branch.
  const int ahead_step = tile.sparse_prefetch ? 0 : ceil_div(2 * kStepBytes, shares);
  const int share_bytes = ahead_step * (kBlock / 2);
  const std::byte* ahead = tile.ahead.base + share * share_bytes * (tile.ahead.offsets ? 1 : tile.count);
  const std::byte* const first_ahead = ahead;
  const std::byte* operands = tile.operands;
  for (int i = 0; i < tile.count; ++i, operands += (Rows - 1) * kRowBytes) {
    const ptrdiff_t offset = tile.blocks.offsets ? tile.blocks.offsets[i] : i * block_bytes(F);
    const std::byte* block = tile.blocks.base + offset + place<F>(0, column) * value_bytes(F);
    if (tile.ahead.offsets) ahead = first_ahead + tile.ahead.offsets[i];
    if (tile.sparse_prefetch) prefetch_sparsely(block, block_bytes(F));

    if constexpr (InAssembly) {
      add_block(sums, block, operands, ahead, 2 * ahead_step);
      operands += kRowBytes;
      ahead += share_bytes;
      continue;
    }
    _Pragma("GCC unroll 2") for (int step = 0; step < kBlock; step += 2) {
      UNROLL for (int line = 0; line < kPrefetches; ++line) prefetch(ahead + line * 64);
      if constexpr (operand_bytes(F) == 2) {
        BitVec pairs[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) pairs[v] = load<BitVec>(block + v * sizeof(Vec));
        UNROLL for (int r = 0; r < Rows; ++r) {
          const BitVec operand = load<uint32_t>(operands + r * kRowBytes) - BitVec{};
          UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = add_pair_product(sums[r][v], pairs[v], operand);
        }
      } else {
        UNROLL for (int half = 0; half < 2; ++half) {
          Vec values[Vectors];
          UNROLL for (int v = 0; v < Vectors; ++v) {
            if constexpr (F == Format::bf16) {
              const BitVec pairs = load<BitVec>(block + v * sizeof(Vec));
              values[v] = half ? second_of_pair(pairs) : first_of_pair(pairs);
            } else {
              values[v] = widen<F>(block + half * kStepBytes + v * kLanes * value_bytes(F));
            }
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Vec operand = splat(load<float>(operands + r * kRowBytes + half * 4));
            UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = add_product(sums[r][v], values[v], operand);
          }
          asm volatile("" : "+r"(block));  // reload the pairs: keeping them would push a sum out of its register
        }
      }
      operands += 2 * operand_bytes(F);
      block += 2 * kStepBytes;
      ahead += ahead_step;
    }
  }

  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * kBlock + v * kLanes, sums[r][v]);
  }
}

template <Format F, int Rows, bool InAssembly = false>
__attribute__((noinline)) void multiply(const Tile& tile) {
  // The assembly prefetches too little for a tile that passes over the blocks alone.
  if constexpr (has_assembly(F, Rows) && !InAssembly) {
    if (tile.shares > 1) return multiply<F, Rows, true>(tile);
  }
  constexpr int kVectors = tile_vectors(Rows);
  for (int column = 0; column < kBlock; column += kVectors * kLanes) {
    multiply_columns<F, Rows, kVectors, InAssembly>(tile, column);
  }
}

template <Format F, int... Rows>
constexpr std::array<void (*)(const Tile&), kTileRows> kernels(std::integer_sequence<int, Rows...>) {
  return {multiply<F, Rows + 1>...};
}

}  // namespace

void multiply_floats(const Tile& tile, Format format, int rows) {
  with_format(format, [&](auto constant) {
    if constexpr (kHasAmx && constant() == Format::bf16) {
      multiply_bf16_on_amx(tile, rows);
    } else {
      static constexpr auto table = kernels<constant()>(std::make_integer_sequence<int, kTileRows>{});
      table[rows - 1](tile);
    }
  });
}

}  // namespace TONNAGE_BUILD
