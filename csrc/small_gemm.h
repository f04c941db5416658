// What the recurrent mixers' kernels share. Each takes a sequence's rows in chunks, with two small GEMMs on a head's
// state for each chunk. The state lies in strips of 32 columns, which do not affect each other; one fits in L1.
#pragma once

#include "formats.h"

namespace TONNAGE_BUILD {

constexpr int kStripVectors = kBlock / kLanes;

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Tiny decays count as zero, so that products do not become subnormal, which is slow on some processors.
inline float flushed(float decay) { return decay < 1e-14f ? 0 : decay; }

inline void prefetch_floats(const float* from, int count) {
  for (int i = 0; i < count; i += 16) prefetch(from + i);
}

// out[row] = keep * out[row] + the sum over steps of a[row, step] * b[step], where `out` and `b` have rows of 32.
struct SmallGemm {
  // The rows of a GEMM's tile: their sums and one broadcast each fill the registers, with one left to load into.
  static constexpr int kTile = kLanes == 16 ? 8 : kLanes == 8 ? 3 : 1;

  float* out;
  const float *a, *b;
  int a_row, a_step, steps;
  float keep = 0;                // 0: `out` is not read
  const float* ahead = nullptr;  // as many rows as `out` has, to prefetch

  template <int Height>
  TONNAGE_INLINE void tile(int first) const {
    Vec sums[Height][kStripVectors] = {};
    if (keep) {
      UNROLL for (int r = 0; r < Height; ++r) {
        const float* kept = out + (first + r) * kBlock;
        UNROLL for (int v = 0; v < kStripVectors; ++v) sums[r][v] = keep * load(kept + v * kLanes);
      }
    }
    if (ahead) {
      UNROLL for (int i = 0; i < Height * kBlock; i += 16) prefetch(ahead + first * kBlock + i);
    }
    const float* left = a + first * a_row;
    for (const float* right = b; right < b + steps * kBlock; right += kBlock, left += a_step) {
      Vec factors[Height];
      UNROLL for (int r = 0; r < Height; ++r) factors[r] = splat(left[r * a_row]);
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const Vec values = load(right + v * kLanes);
        UNROLL for (int r = 0; r < Height; ++r) sums[r][v] = add_product(sums[r][v], factors[r], values);
      }
    }
    UNROLL for (int r = 0; r < Height; ++r) {
      UNROLL for (int v = 0; v < kStripVectors; ++v) store(out + (first + r) * kBlock + v * kLanes, sums[r][v]);
    }
  }

  TONNAGE_INLINE void run(int rows) const {
    int first = 0;
    for (; first + kTile <= rows; first += kTile) tile<kTile>(first);
    for (; kTile > 2 && first + 2 <= rows; first += 2) tile<2>(first);
    for (; first < rows; ++first) tile<1>(first);
  }
};

}  // namespace TONNAGE_BUILD
