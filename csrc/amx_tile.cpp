#include "amx_tile.h"

#include <array>

#if defined(TONNAGE_AMX)

namespace TONNAGE_BUILD {
namespace {

constexpr int kLineBytes = kBlock * sizeof(uint32_t);  // one word of each column: a row of two registers

// The operand of LDTILECFG: the shape of each register.
struct alignas(64) Config {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  constexpr void shape(std::initializer_list<int> registers, int height, int bytes) {
    for (const int index : registers) {
      rows[index] = height;
      row_bytes[index] = height ? bytes : 0;
    }
  }
};

// Registers 0 to 3 hold sums, 4 and 5 operands, and 6 and 7 the left and right halves of a block.
constexpr auto kBf16Configs = [] {
  std::array<Config, 2 * kAmxRows + 1> configs;
  for (int rows = 1; rows <= 2 * kAmxRows; ++rows) {
    configs[rows].shape({0, 1, 4}, std::min(rows, kAmxRows), 64);
    configs[rows].shape({2, 3, 5}, std::max(rows - kAmxRows, 0), 64);
    configs[rows].shape({6, 7}, kBlock / 2, 64);
  }
  return configs;
}();

constexpr auto kByteConfigs = [] {
  std::array<Config, kAmxRows + 1> configs;
  for (int rows = 1; rows <= kAmxRows; ++rows) {
    configs[rows].shape({0, 1, 2, 3}, rows, 64);
    configs[rows].shape({4, 5}, rows, kBlock);
    configs[rows].shape({6, 7}, kBlock / 4, 64);
  }
  return configs;
}();

// Loading a configuration is slow. It is read back, not remembered, since torch may use AMX on the same thread.
TONNAGE_INLINE void configure(const Config& wanted) {
  Config current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (_mm512_cmpneq_epi64_mask(load<__m512i>(&current), load<__m512i>(&wanted))) {
    asm volatile("ldtilecfg %0" : : "m"(wanted));
  }
}

// GCC's own intrinsic does not say that it reads memory.
template <int Register>
TONNAGE_INLINE void load_tile(const void* from, ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Register) : "memory");
}

template <int Register>
TONNAGE_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(ptrdiff_t(kLineBytes)), "i"(Register) : "memory");
}

template <int Register>
TONNAGE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Register));
}

template <int Register>
TONNAGE_INLINE void start_sums(const Tile& tile, const float* sums) {
  if (tile.resume) load_tile<Register>(sums, kLineBytes);
  else zero_tile<Register>();
}

template <bool HasLowerRows>
void multiply_bf16(const Tile& tile, int rows) {
  constexpr int kRowBytes = kBlock * sizeof(uint16_t), kBlockBytes = block_bytes(Format::bf16);
  float *const upper = tile.sums, *const lower = upper + kAmxRows * kBlock;
  start_sums<0>(tile, upper);
  start_sums<1>(tile, upper + kLanes);
  if constexpr (HasLowerRows) {
    start_sums<2>(tile, lower);
    start_sums<3>(tile, lower + kLanes);
  }

  Prefetcher prefetcher(tile, tile.count * kBlockBytes);
  const int share_bytes = ceil_div(kBlockBytes, tile.shares);
  const std::byte* operands = tile.operands;
  for (int i = 0; i < tile.count; ++i, operands += rows * kRowBytes) {
    const std::byte* block = tile.blocks.base + (tile.blocks.offsets ? tile.blocks.offsets[i] : i * kBlockBytes);
    load_tile<4>(operands, kRowBytes);
    load_tile<6>(block, kLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    load_tile<7>(block + 64, kLineBytes);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (HasLowerRows) {
      load_tile<5>(operands + kAmxRows * kRowBytes, kRowBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    if (tile.ahead.offsets) prefetch(tile.ahead.base + tile.ahead.offsets[i] + tile.share * share_bytes, share_bytes);
    else prefetcher.step();
  }

  store_tile<0>(upper);
  store_tile<1>(upper + kLanes);
  if constexpr (HasLowerRows) {
    store_tile<2>(lower);
    store_tile<3>(lower + kLanes);
  }
}

// For each byte of a column's unpacked codes, the place of its step's operand.
constexpr int operand_place(Codes codes, int byte) {
  const int shift = byte % 4 * 8 + byte % word_codes(codes) / 4 * code_bits(codes);
  int step = byte / word_codes(codes) * word_codes(codes);
  while (code_shift(codes, step) != shift) ++step;
  return step;
}

template <Codes C>
void split(std::byte* operands, int count, size_t stride) {
  static constexpr auto kOrder = [] {
    std::array<uint8_t, 2 * kBlock> order;
    for (int i = 0; i < 2 * kBlock; ++i) order[i] = 2 * operand_place(C, i % kBlock) + i / kBlock;
    return order;
  }();
  for (int i = 0; i < count; ++i, operands += stride) {
    store(operands, _mm512_permutexvar_epi8(load<__m512i>(&kOrder), load<__m512i>(operands)));
  }
}

template <int Bits>
void unpack_integers(const Packed& weight, const std::byte* panel, int first_block, int count, UnpackedBlock* to) {
  constexpr int kParts = 8 / Bits, kBlockBytes = kBlock * kBlock * Bits / 8;
  const int header_bytes = weight.header_bytes(), group_blocks = weight.group_blocks;
  const bool zero_points = weight.zero_points;
  int left = group_blocks - first_block % group_blocks;
  const std::byte* header = panel + weight.header_offset(first_block / group_blocks);
  const std::byte* block = header + header_bytes + (group_blocks - left) * kBlockBytes;
  for (; count > 0; --count, ++to) {
    UNROLL for (int column = 0; column < kBlock; column += kLanes) {
      const std::byte* scale = header + column * sizeof(uint16_t);
      store(to->scale + column, widen<Format::fp16>(scale));
      store(to->offset + column, zero_points ? widen<Format::fp16>(scale + kScalesBytes) : splat(1 << (Bits - 1)));
      UNROLL for (int line = 0; line < kBlock / 4; ++line) {
        const BitVec words = load<BitVec>(block + line / kParts * kLineBytes + column * sizeof(uint32_t));
        store(to->words[line] + column, words >> line % kParts * Bits & ((1 << Bits) - 1) * 0x01010101u);
      }
    }
    block += kBlockBytes;
    if (--left == 0) {
      header = block;
      block += header_bytes;
      left = group_blocks;
    }
  }
}

// Each span has scales of its own, so its dot products leave the registers, and vector code adds them to the sums.
// AMX multiplies one span while the one before it is stored, and the one before that is added.
template <Codes C>
void multiply_bytes(const Tile& tile, int span, int rows) {
  constexpr bool kIsSplit = operand_bits(C) == 16;
  constexpr int kStride = sizeof(Operands<C>);
  alignas(64) int32_t dots[2][1 + kIsSplit][kAmxRows][kBlock];
  const auto* const blocks = reinterpret_cast<const UnpackedBlock*>(tile.blocks.base);
  const auto* const operands = reinterpret_cast<const Operands<C>*>(tile.operands);
  float* const sums = tile.sums;
  const int count = tile.count, spans = ceil_div(count, span);
  if (!tile.resume) std::fill_n(sums, rows * kBlock, 0.0f);
  Prefetcher prefetcher(tile, tile.ahead_bytes);

  const auto last_block = [&](int i) { return std::min((i + 1) * span, count) - 1; };
  const auto multiply = [&](int i) {
    zero_tile<0>();
    zero_tile<1>();
    if constexpr (kIsSplit) {
      zero_tile<2>();
      zero_tile<3>();
    }
    for (int block = i * span; block <= last_block(i); ++block) {
      const auto* values = reinterpret_cast<const std::byte*>(operands[block * rows].values);
      load_tile<4>(values + kIsSplit * kBlock, kStride);
      load_tile<6>(blocks[block].words[0], kLineBytes);
      _tile_dpbsud(0, 4, 6);
      load_tile<7>(blocks[block].words[0] + kLanes, kLineBytes);
      _tile_dpbsud(1, 4, 7);
      if constexpr (kIsSplit) {
        load_tile<5>(values, kStride);
        _tile_dpbuud(2, 5, 6);
        _tile_dpbuud(3, 5, 7);
      }
      prefetcher.step();
    }
  };
  const auto put_away = [&](int i) {
    store_tile<0>(dots[i % 2][0]);
    store_tile<1>(dots[i % 2][0][0] + kLanes);
    if constexpr (kIsSplit) {
      store_tile<2>(dots[i % 2][1]);
      store_tile<3>(dots[i % 2][1][0] + kLanes);
    }
  };
  const auto add = [&](int i) {
    const UnpackedBlock& block = blocks[last_block(i)];
    const Operands<C>* last = operands + last_block(i) * rows;
    const Vec scales[2] = {load(block.scale), load(block.scale + kLanes)};
    const Vec offsets[2] = {load(block.offset), load(block.offset + kLanes)};
    _Pragma("GCC unroll 2") for (int r = 0; r < rows; ++r) {
      Vec results[2];
      UNROLL for (int v = 0; v < 2; ++v) {
        BitVec dot = load<BitVec>(dots[i % 2][0][r] + v * kLanes);
        if constexpr (kIsSplit) dot = (dot << 8) + load<BitVec>(dots[i % 2][1][r] + v * kLanes);
        const Vec total = __builtin_convertvector((IntVec)dot, Vec), sum = load(sums + r * kBlock + v * kLanes);
        results[v] = add_scaled(sum, total, scales[v], offsets[v], last[r]);
      }
      UNROLL for (int v = 0; v < 2; ++v) store(sums + r * kBlock + v * kLanes, results[v]);
    }
  };

  multiply(0);
  for (int i = 0; i < spans; ++i) {
    put_away(i);
    if (i + 1 < spans) multiply(i + 1);
    if (i > 0) add(i - 1);
  }
  add(spans - 1);
}

}  // namespace

void multiply_bf16_on_amx(const Tile& tile, int rows) {
  configure(kBf16Configs[rows]);
  if (rows > kAmxRows) multiply_bf16<true>(tile, rows);
  else multiply_bf16<false>(tile, rows);
}

void split_operands(Codes codes, std::byte* operands, int count, size_t stride) {
  if (codes == Codes::int4) split<Codes::int4>(operands, count, stride);
  if (codes == Codes::int8) split<Codes::int8>(operands, count, stride);
}

void unpack_to_bytes(const Packed& weight, const std::byte* panel, int first_block, int count, UnpackedBlock* to) {
  (weight.codes == Codes::int8 ? unpack_integers<8> : unpack_integers<4>)(weight, panel, first_block, count, to);
}

void multiply_bytes_on_amx(const Tile& tile, const Packed& weight, int rows) {
  configure(kByteConfigs[rows]);
  with_codes(weight.codes, [&](auto constant) {
    constexpr Codes C = constant();
    if constexpr (is_integer(C)) multiply_bytes<C>(tile, span_blocks(weight), rows);
  });
}

}  // namespace TONNAGE_BUILD

#endif
