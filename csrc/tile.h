// The one inner loop: a few rows times a run of blocks. It serves weights, Q K^T and P V alike.
#pragma once

#include "formats.h"

namespace TONNAGE_BUILD {

// Two vectors of sums a row. AVX-512 has 32 registers: 24 sums, 2 of the block, a broadcast and a mask. The others
// have 16, of which 12 are sums.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;

#if defined(__AMX_TILE__)
#define TONNAGE_AMX
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif
constexpr int kAmxRows = 16;  // of one register

// The most rows of a tile for blocks of floats.
constexpr int tile_rows(Format format) { return kHasAmx && format == Format::bf16 ? 2 * kAmxRows : kTileRows; }
constexpr int kMaxTileRows = tile_rows(Format::bf16);

// With few rows there are registers for more columns, and the blocks are read in fewer passes.
constexpr int tile_vectors(int rows) { return std::min(kBlock / kLanes, rows == 1 ? 8 : rows == 2 ? 4 : 2); }

// Block i lies at base + offsets[i]; without offsets, the blocks are adjacent.
struct Blocks {
  const std::byte* base;
  const ptrdiff_t* offsets = nullptr;
};

struct Tile {
  const std::byte* operands;  // [block][row][32], as put_operands() writes them
  Blocks blocks;
  int count;    // of blocks
  float* sums;  // [row][32]
  bool resume;  // add to `sums`, not to zero
  // Blocks that will be needed next. When `shares` tiles pass over the same blocks, each prefetches its `share` of
  // these, so memory streams evenly while all of them multiply.
  Blocks ahead;
  int share, shares;
  int ahead_bytes = 0;  // if they hold codes; blocks of floats are `count` again
  bool sparse_prefetch = false;  // `ahead` is the tile's own place in one long stream, for prefetch_sparsely()
};

// The streams in which a thread prefetches a run of blocks. A core with AMX reads a quarter more from four than from
// one. AMD's read a third less.
constexpr int kStreams = kHasAmx ? 4 : 1;

TONNAGE_INLINE void prefetch(const std::byte* start, int bytes) {
  for (int line = 0; line < bytes; line += 64) prefetch(start + line);
}

inline bool is_intel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// A prefetch of only some lines, for an Intel core that reads one long stream and is about to read these bytes of it.
//
// Its L2 prefetcher keeps more lines in flight than prefetch instructions can, but only within 4 KiB pages that are
// being read in order. So each of the next five pages is touched in order, at an eighth of the stream's pace, and the
// hardware fetches the rest. On Ice Lake that reads a quarter more than prefetching every line does.
TONNAGE_INLINE void prefetch_sparsely(const std::byte* start, int bytes) {
  constexpr uintptr_t kPageBytes = 4096, kPages = 5, kSlowdown = 8, kStride = 64 * kSlowdown;
  const auto first = reinterpret_cast<uintptr_t>(start);
  for (uintptr_t at = (first + kStride - 1) / kStride * kStride; at < first + bytes; at += kStride) {
    const uintptr_t own_page = at - at % kPageBytes;
    UNROLL for (uintptr_t page = 1; page <= kPages; ++page) {
      const uintptr_t read_since_first_touch = (kPages - page) * kPageBytes + at % kPageBytes;
      prefetch(reinterpret_cast<const void*>(own_page + page * kPageBytes + read_since_first_touch / kSlowdown));
    }
  }
}

// Prefetches a tile's share of the adjacent blocks ahead, in one step for each block that it multiplies.
class Prefetcher {
 public:
  Prefetcher(const Tile& tile, int ahead_bytes)
      : sparse_prefetch_(tile.sparse_prefetch),
        stream_bytes_(ahead_bytes / kStreams),
        step_bytes_(ceil_div(ahead_bytes, tile.shares * tile.count)),
        next_(tile.ahead.base + tile.share * tile.count * step_bytes_ / kStreams) {}

  TONNAGE_INLINE void step() {
    if (sparse_prefetch_) prefetch_sparsely(next_, step_bytes_);
    else prefetch(next_ + stream_ * stream_bytes_, step_bytes_);
    stream_ = (stream_ + 1) % kStreams;
    if (stream_ == 0) next_ += step_bytes_;
  }

 private:
  const bool sparse_prefetch_;
  const int stream_bytes_, step_bytes_;
  const std::byte* next_;
  unsigned stream_ = 0;
};

void multiply_floats(const Tile& tile, Format format, int rows);

// The rows are rounded to bf16 where the processor multiplies bf16 pairs, and otherwise stay fp32.
constexpr int operand_bytes(Format format) { return kHasPairProduct && format == Format::bf16 ? 2 : 4; }

// Writes kLanes values of one row of a tile, from step `step` on.
TONNAGE_INLINE void put_operands(Format format, std::byte* operands, int rows, int row, unsigned step, Vec values) {
  const size_t index = (size_t(step / kBlock) * rows + row) * kBlock + step % kBlock;
  if (operand_bytes(format) == 2) store(operands + index * 2, to_bf16(values));
  else store(operands + index * 4, values);
}

// Cuts rows into tiles of nearly equal height: 16 rows are 6 + 5 + 5, not 6 + 6 + 4.
struct Tiling {
  int rows, tiles, height;  // of the highest

  Tiling(int rows, int max_height) : rows(rows), tiles(ceil_div(rows, max_height)), height(ceil_div(rows, tiles)) {}
  int first_row(int tile) const { return tile * (height - 1) + std::min(tile, high_tiles()); }
  int rows_of(int tile) const { return height - (tile >= high_tiles()); }
  int tile_of(int row) const {
    return row < high_tiles() * height ? row / height : (row - high_tiles()) / (height - 1);
  }

 private:
  int high_tiles() const { return rows - tiles * (height - 1); }
};

}  // namespace TONNAGE_BUILD
