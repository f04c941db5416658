// The inner loop for MXFP4 and NVFP4. A byte shuffle turns codes into twice their values, which are integers, so they
// meet 16-bit operands as int4 codes do. The two formats differ only in their scales.
#include <array>
#include <utility>

#include "code_tile.h"

namespace TONNAGE_BUILD {
namespace {

using Row = Operands<Codes::fp4>;

constexpr int kWordSteps = word_codes(Codes::fp4), kBlockWords = kBlock / kWordSteps;
constexpr int kLineBytes = kBlock * sizeof(uint32_t);  // one word of each column
constexpr int kRegisters = kLanes == 16 ? 32 : 16;

// The inner loop reads these from memory each time, as its sums leave them no registers.
struct alignas(64) Constants {
  int8_t table[sizeof(ShortVec)] = {};
  ShortVec nibbles = 0x0f0f - ShortVec{}, high_nibble = 0x0f00 - ShortVec{}, high_byte = 0xff00 - ShortVec{};

  constexpr Constants() {
    for (size_t i = 0; i < sizeof table; ++i) table[i] = kDoubledFp4[i % 16];
  }
};

constexpr Constants kConstants;

// Adds the products of one word of each column. A value takes the high byte of its 16 bits, which keeps its sign; the
// rows' scales make up for that factor, as it is kScaleGain.
template <int Rows, int Vectors>
TONNAGE_INLINE void add_word(IntVec (&dots)[Rows][Vectors], const std::byte*& words, const std::byte*& operands) {
  // A lookup gives two pairs of steps, but the second needs registers to wait in.
  constexpr bool kSharesLookups = (Rows + 2) * Vectors + 4 <= kRegisters;
  const Constants* constants = &kConstants;
  ShortVec found[Vectors];
  UNROLL for (int turn = 0; turn < 4; ++turn) {
    const int nibble = turn / 2, byte = turn % 2, pair = nibble + 2 * byte;
    asm volatile("" : "+r"(words), "+r"(operands), "+r"(constants));  // load late, as in code_tile.cpp
    ShortVec values[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const ShortVec codes = load<ShortVec>(words + v * sizeof(ShortVec)), table = load<ShortVec>(constants->table);
      if constexpr (kSharesLookups) {
        if (byte == 0) found[v] = look_up_bytes(table, codes >> 4 * nibble & constants->nibbles);
        values[v] = byte == 0 ? found[v] << 8 : found[v] & constants->high_byte;
      } else {
        values[v] = look_up_bytes(table, (pair == 3 ? codes >> 4 : codes << (8 - 4 * pair)) & constants->high_nibble);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const BitVec operand = load<uint32_t>(operands + r * sizeof(Row) + pair * sizeof(uint32_t)) - BitVec{};
      UNROLL for (int v = 0; v < Vectors; ++v) dots[r][v] = add_short_products(dots[r][v], (BitVec)values[v], operand);
    }
  }
  words += kLineBytes;
  operands += kWordSteps * sizeof(int16_t);
}

// The sums still lack the halving of the codes, and NVFP4's scale for each output.
void finish_sums(float* sums, int rows, const std::byte* row_scales) {
  for (int column = 0; column < kBlock; column += kLanes) {
    const Vec factor = row_scales ? load(row_scales + column * sizeof(float)) * (kScaleGain / 2) : splat(0.5f);
    for (int r = 0; r < rows; ++r) store(sums + r * kBlock + column, load(sums + r * kBlock + column) * factor);
  }
}

template <bool IsNvfp4, int Rows>
void multiply(const Tile& tile, const Packed& weight, int first_block) {
  constexpr int kVectors = std::min(kBlock / kLanes, Rows == 1 ? 4 : 2), kBlockBytes = block_bytes(Codes::fp4);
  constexpr int kGroupWords = IsNvfp4 ? kBlockWords / 2 : kBlockWords;
  const std::byte* words = tile.blocks.base;
  int line = IsNvfp4 ? 0 : first_block % 2;  // of the header
  const std::byte* header = words - line * kBlockBytes - kScalesBytes;

  Prefetcher prefetcher(tile, tile.ahead_bytes);
  const auto* rows = reinterpret_cast<const Row*>(tile.operands);
  float* sums = tile.sums;
  if (!tile.resume) std::fill_n(sums, Rows * kBlock, 0.0f);

  for (int count = tile.count; count > 0; --count, rows += Rows) {
    prefetcher.step();
    _Pragma("GCC unroll 1") for (int first_word = 0; first_word < kBlockWords; first_word += kGroupWords) {
      _Pragma("GCC unroll 1") for (int column = 0; column < kBlock; column += kVectors * kLanes) {
        const std::byte* next_words = words + column * sizeof(uint32_t);
        const auto* operands = reinterpret_cast<const std::byte*>(rows->values + first_word * kWordSteps);
        IntVec dots[Rows][kVectors] = {};
        UNROLL for (int word = 0; word < kGroupWords; ++word) add_word(dots, next_words, operands);
        asm volatile("" : "+r"(rows), "+r"(sums));  // the rows' scales and sums have no registers to wait in
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const std::byte* bytes = header + line * kBlock + column + v * kLanes;
          const Vec scale = IsNvfp4 ? widen<Format::fp8_e4m3>(bytes) : (Vec)((bytes_to_ints(bytes) & 0xff) << 23);
          UNROLL for (int r = 0; r < Rows; ++r) {
            float* sum = sums + r * kBlock + column + v * kLanes;
            store(sum, load(sum) + __builtin_convertvector(dots[r][v], Vec) * rows[r].scale * scale);
          }
        }
      }
      words += kGroupWords * kLineBytes;
      if (++line == 2) {
        line = 0;
        header = words;
        words += kScalesBytes;
      }
    }
  }
  // After a panel's last block, `header` points at its end.
  if (first_block + tile.count == weight.blocks()) finish_sums(sums, Rows, IsNvfp4 ? header : nullptr);
}

template <bool IsNvfp4, int... Rows>
constexpr std::array<CodeTileKernel, kTileRows> kernels(std::integer_sequence<int, Rows...>) {
  return {multiply<IsNvfp4, Rows + 1>...};
}

}  // namespace

CodeTileKernel fp4_tile_kernel(bool is_nvfp4, int rows) {
  constexpr auto kHeights = std::make_integer_sequence<int, kTileRows>{};
  static constexpr auto nvfp4 = kernels<true>(kHeights), mxfp4 = kernels<false>(kHeights);
  return (is_nvfp4 ? nvfp4 : mxfp4)[rows - 1];
}

}  // namespace TONNAGE_BUILD
