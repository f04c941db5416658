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

// Calls emit(word, codes) with a block's codes, for each word of a row's operands.
template <class Type, Codes C, class Emit>
TONNAGE_INLINE void decode_block(ggml::Structs from, unsigned block, Emit emit) {
  UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
    const BitVec codes = Type::codes(from, block, quad);
    if constexpr (operand_bits(C) == 8) {
      emit(quad, codes);
    } else {
      emit(2 * quad, (BitVec)((ShortVec)codes & 0xff));
      emit(2 * quad + 1, (BitVec)((ShortVec)codes >> 8));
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

template <Codes C>
TONNAGE_INLINE Vec add_first_offset(Vec sum, Vec offset, const Operands<C>& row) {
  return add_product(sum, offset, splat(-row.scale * row.half_sums[0]));
}

// A struct's blocks are unrolled, so that their shifts are constants, and they share the decoding of its scales.
template <class Type, Codes C>
void multiply_row(const Tile& tile, const Packed&, int) {
  const auto* rows = reinterpret_cast<const Operands<C>*>(tile.operands);
  const std::byte* structs = tile.blocks.base;
  Prefetcher prefetcher(tile, tile.ahead_bytes);
  float* const sums = tile.sums;
  if (!tile.resume) std::fill_n(sums, kBlock, 0.0f);

  for (int count = tile.count; count > 0; count -= Type::kBlocks) {
    _Pragma("GCC unroll 1") for (int v = 0; v < kVectors; ++v) {
      for (int block = v; block < Type::kBlocks; block += kVectors) prefetcher.step();
      const ggml::Structs from{structs, v * kLanes};
      Vec sum = load(sums + v * kLanes);
      UNROLL for (int block = 0; block < Type::kBlocks; ++block) {
        asm volatile("" : "+r"(rows));  // the operands have no registers to wait in
        const Operands<C>& row = rows[block];
        IntVec parts[4] = {};  // in 16 bits, two for each 16 steps, which hides the latency of adding
        decode_block<Type, C>(from, block, [&](int word, BitVec codes) {
          IntVec& part = parts[operand_bits(C) == 8 ? 0 : word / 8 * 2 + word % 2];
          part = add_word(part, codes, row, word);
        });
        const ggml::Scales scales = Type::scales(from, block);
        IntVec halves[2] = {parts[0] + parts[1], parts[2] + parts[3]};
        UNROLL for (int half = 0; half < 2 * Type::kHasFactors; ++half) {
          halves[half] = (halves[half] - Type::kMiddle * row.half_sums[half]) * (IntVec)scales.factors[half];
        }
        sum = add_block(sum, halves[0] + halves[1], scales.scale, scales.offset, row);
        if constexpr (Type::kHasFirstOffset) sum = add_first_offset(sum, scales.first_offset, row);
      }
      store(sums + v * kLanes, sum);
    }
    rows += Type::kBlocks;
    structs += kBlock * Type::kBytes;
  }
}

template <class Type, Codes C>
void unpack_struct(ggml::Structs from, UnpackedBlock* __restrict to) {
  const auto in_both_halves = [](BitVec factor) { return (ShortVec)((factor & 0xffff) | factor << 16); };
  UNROLL for (int block = 0; block < Type::kBlocks; ++block) {
    const ggml::Scales scales = Type::scales(from, block);
    store(to[block].scale + from.column, scales.scale);
    store(to[block].offset + from.column, scales.offset);
    store(to[block].first_offset + from.column, scales.first_offset);
    decode_block<Type, C>(from, block, [&](int word, BitVec codes) {
      if constexpr (Type::kHasFactors) {
        codes = (BitVec)(((ShortVec)codes - Type::kMiddle) * in_both_halves(scales.factors[word / 8]));
      }
      store(to[block].words[word] + from.column, codes);
    });
  }
}

// The registers hold a block's dot products, so the scaled sums stay in L1.
template <Codes C, int Rows>
void multiply_unpacked(const Tile& tile, const Packed& weight, int) {
  constexpr int kWords = kBlock * operand_bits(C) / 32;
  const bool has_first_offset = C == Codes::ggml && weight.ggml_type == GgmlType::q2_k;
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
      store(sums + i, add_first_offset(load(sums + i), load(block->first_offset + i % kBlock), rows[i / kBlock]));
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
    for (int i = 0; i < count / Type::kBlocks; ++i) {
      _Pragma("GCC unroll 1") for (int column = 0; column < kBlock; column += kLanes) {
        unpack_struct<Type, C>({structs + i * kBlock * Type::kBytes, column}, to + i * Type::kBlocks);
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
