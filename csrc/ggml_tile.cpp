#include "ggml_tile.h"

#include <array>
#include <utility>

namespace TONNAGE_BUILD {
namespace {

constexpr int kVectors = kBlock / kLanes;

// Calls body(type, constant), where `constant()` is the kind of codes at compile time.
template <class Body>
auto with_decoding(const Packed& weight, Body body) {
  return with_ggml_type(weight.ggml_type, [&]<class Type>(Type type) {
    if constexpr (Type::kHasNibbles) {
      if (weight.codes == Codes::ggml_a8) return body(type, std::integral_constant<Codes, Codes::ggml_a8>{});
    }
    return body(type, std::integral_constant<Codes, Codes::ggml>{});
  });
}

// Calls emit(word, integers) with a block's weights, for each word of a row's operands.
template <class Type, Codes C, class Emit>
TONNAGE_INLINE void decode_block(ggml::Structs from, unsigned block, const ggml::Scales& scales, Emit emit) {
  const auto in_both_halves = [](BitVec factor) { return (ShortVec)((factor & 0xffff) | factor << 16); };
  const ShortVec factors[2] = {in_both_halves(scales.factors[0]), in_both_halves(scales.factors[1])};
  UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
    const BitVec codes = Type::codes(from, block, quad);
    if constexpr (operand_bits(C) == 8) {
      emit(quad, codes);
    } else {
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        ShortVec pair = odd ? (ShortVec)codes >> 8 : (ShortVec)codes & 0xff;
        if constexpr (Type::kHasFactors) pair = (pair - Type::kMiddle) * factors[quad / 4];
        emit(2 * quad + odd, (BitVec)pair);
      }
    }
  }
}

template <Codes C>
TONNAGE_INLINE IntVec add_word(IntVec dot, BitVec weights, const Operands<C>& row, int word) {
  const BitVec operand = load<uint32_t>(reinterpret_cast<const std::byte*>(row.values) + 4 * word) - BitVec{};
  return (operand_bits(C) == 8 ? add_nibble_products : add_short_products)(dot, weights, operand);
}

template <Codes C>
TONNAGE_INLINE Vec add_block(Vec sum, IntVec dot, Vec scale, Vec offset, const Operands<C>& row) {
  const Vec total = __builtin_convertvector(operand_bits(C) == 8 ? nibble_total(dot) : dot, Vec);
  return add_scaled(sum, total, scale, offset, row);
}

template <class Type, Codes C>
void multiply_row(const Tile& tile, const Packed&, int) {
  constexpr int kStructBytes = kBlock * Type::kBytes;
  const auto* row = reinterpret_cast<const Operands<C>*>(tile.operands);
  const std::byte* structs = tile.blocks.base;
  Prefetcher prefetcher(tile, tile.ahead_bytes);
  Vec sums[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = tile.resume ? load(tile.sums + v * kLanes) : Vec{};

  for (int count = tile.count; count > 0; count -= Type::kBlocks, structs += kStructBytes) {
    _Pragma("GCC unroll 1") for (unsigned block = 0; block < Type::kBlocks; ++block, ++row) {
      prefetcher.step();
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const ggml::Structs from{structs, v * kLanes};
        const ggml::Scales scales = Type::scales(from, block);
        IntVec dot{};
        decode_block<Type, C>(from, block, scales,
                              [&](int word, BitVec weights) { dot = add_word(dot, weights, *row, word); });
        sums[v] = add_block(sums[v], dot, scales.scale, scales.offset, *row);
        if (Type::kHasFirstOffset) sums[v] = add_product(sums[v], scales.first_offset, splat(row->minus_first_sum));
      }
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) store(tile.sums + v * kLanes, sums[v]);
}

// The registers hold a block's dot products, so the scaled sums stay in L1.
template <Codes C, int Rows>
void multiply_unpacked(const Tile& tile, const Packed& weight, int) {
  constexpr int kWords = kBlock * operand_bits(C) / 32;
  const bool has_first_offset = weight.ggml_type == GgmlType::q2_k;
  Prefetcher prefetcher(tile, tile.ahead_bytes);
  const auto* block = reinterpret_cast<const UnpackedBlock*>(tile.blocks.base);
  const auto* rows = reinterpret_cast<const Operands<C>*>(tile.operands);
  float* const sums = tile.sums;
  if (!tile.resume) std::fill_n(sums, Rows * kBlock, 0.0f);

  for (int count = tile.count; count > 0; --count, ++block, rows += Rows) {
    prefetcher.step();
    _Pragma("GCC unroll 1") for (int column = 0; column < kBlock; column += 2 * kLanes) {
      IntVec dots[Rows][2] = {};
      UNROLL for (int word = 0; word < kWords; ++word) {
        const BitVec left = load<BitVec>(block->words[word] + column);
        const BitVec right = load<BitVec>(block->words[word] + column + kLanes);
        UNROLL for (int r = 0; r < Rows; ++r) {
          dots[r][0] = add_word(dots[r][0], left, rows[r], word);
          dots[r][1] = add_word(dots[r][1], right, rows[r], word);
        }
        asm volatile("" : "+r"(block), "+r"(rows));  // load late, as in code_tile.cpp
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < 2; ++v) {
          const int at = column + v * kLanes;
          float* sum = sums + r * kBlock + at;
          store(sum, add_block(load(sum), dots[r][v], load(block->scale + at), load(block->offset + at), rows[r]));
        }
      }
    }
    for (int i = 0; has_first_offset && i < Rows * kBlock; i += kLanes) {
      const Vec offset = load(block->first_offset + i % kBlock);
      store(sums + i, add_product(load(sums + i), offset, splat(rows[i / kBlock].minus_first_sum)));
    }
  }
}

template <Codes C, int... Rows>
constexpr std::array<CodeTileKernel, kTileRows - 1> kernels(std::integer_sequence<int, Rows...>) {
  return {multiply_unpacked<C, Rows + 2>...};
}

}  // namespace

void unpack_ggml(const Packed& weight, const std::byte* structs, int count, UnpackedBlock* to) {
  with_decoding(weight, [=]<class Type, Codes C>(Type, std::integral_constant<Codes, C>) {
    _Pragma("GCC unroll 1") for (unsigned i = 0; i < unsigned(count); ++i) {
      _Pragma("GCC unroll 1") for (int column = 0; column < kBlock; column += kLanes) {
        const ggml::Structs from{structs + i / Type::kBlocks * kBlock * Type::kBytes, column};
        const ggml::Scales scales = Type::scales(from, i % Type::kBlocks);
        store(to[i].scale + column, scales.scale);
        store(to[i].offset + column, scales.offset);
        store(to[i].first_offset + column, scales.first_offset);
        decode_block<Type, C>(from, i % Type::kBlocks, scales,
                              [&](int word, BitVec weights) { store(to[i].words[word] + column, weights); });
      }
    }
  });
}

void dequantize_column(const UnpackedBlock& block, int column, float* to) {
  for (int step = 0; step < kBlock; ++step) {
    const int16_t integer = block.words[step / 4 * 2 + step % 2][column] >> step / 2 % 2 * 16;
    const float offset = block.offset[column] + (step < kBlock / 2 ? block.first_offset[column] : 0);
    to[step] = block.scale[column] * integer - offset;
  }
}

CodeTileKernel ggml_tile_kernel(const Packed& weight, int rows) {
  return with_decoding(weight, [=]<class Type, Codes C>(Type, std::integral_constant<Codes, C>) {
    static constexpr auto table = kernels<C>(std::make_integer_sequence<int, kTileRows - 1>{});
    return rows == 1 ? multiply_row<Type, C> : table[rows - 2];
  });
}

}  // namespace TONNAGE_BUILD
