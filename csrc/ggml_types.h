// The quantized types of GGUF files, decoded for kLanes outputs at a time.
//
// A row of such a matrix is a run of structs, each of 32 or 256 weights. They keep the file's bits: a panel only
// interleaves its 32 rows' structs word by word, so that a vector holds the same word of adjacent outputs.
#pragma once

#include "formats.h"

namespace TONNAGE_BUILD {

enum class GgmlType { none, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs };

namespace ggml {

constexpr int kLineBytes = kBlock * sizeof(uint32_t);  // one word of each of a panel's outputs
constexpr uint32_t kEachByte = 0x01010101;

// The structs of kLanes outputs. An fp16 that shares its word with no other is taken out, and lies after the words.
struct Structs {
  const std::byte* data;
  int column;

  TONNAGE_INLINE BitVec word(int index) const { return load<BitVec>(data + index * kLineBytes + 4 * column); }
  // `bits` bits of each of a word's four bytes, moved from bit `from` to bit `to`.
  TONNAGE_INLINE BitVec fields(int index, int from, int bits, int to = 0) const {
    const BitVec moved = from > to ? word(index) >> (from - to) : word(index) << (to - from);
    return moved & (((1 << bits) - 1) << to) * kEachByte;
  }
  TONNAGE_INLINE BitVec byte(int first_word, unsigned index) const {
    return word(first_word + index / 4) >> index % 4 * 8 & 0xff;
  }
  TONNAGE_INLINE Vec fp16(int index, int half) const {
    return from_fp16(__builtin_convertvector(word(index) >> 16 * half, HalfVec));
  }
  TONNAGE_INLINE Vec lone_fp16(int words) const { return widen<Format::fp16>(data + words * kLineBytes + 2 * column); }
};

TONNAGE_INLINE Vec to_float(BitVec values) { return __builtin_convertvector((IntVec)values, Vec); }

// In a block of 32 steps, weight = scale * factor * (code - kMiddle) - offset.
struct Scales {
  Vec scale, offset = {};
  Vec first_offset = {};   // a further one, for the first 16 steps
  BitVec factors[2] = {};  // small integers, for each 16 steps; 1 in a type that has none
};

// A type gives the Scales of a struct's blocks, and `codes`: a byte for each of the steps 4 * quad to 4 * quad + 3.
struct Defaults {
  static constexpr int kBlocks = 8;
  static constexpr int kLoneAt = -1;  // the byte at which the file has the lone fp16
  static constexpr int kMiddle = 0;
  static constexpr bool kHasFactors = false, kHasFirstOffset = false;
  static constexpr bool kHasNibbles = false;  // its codes can meet 8-bit operands
};

// Sixteen bytes, with steps 0 to 15 in their low nibbles.
TONNAGE_INLINE BitVec nibbles(Structs from, int first_word, int quad) {
  return from.fields(first_word + quad % 4, quad / 4 * 4, 4);
}

// From a word that has a bit for each step, to bit 4 of each step's byte.
TONNAGE_INLINE BitVec fifth_bits(BitVec word, int quad) { return (word >> 4 * quad & 15) * 0x02040810 & 0x10101010; }

// The levels of the IQ4 types, plus 128.
TONNAGE_INLINE BitVec levels(BitVec codes) {
  constexpr int8_t kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  struct Table {
    uint8_t bytes[sizeof(ShortVec)];
  };
  static constexpr Table kTable = [&] {
    Table table;
    for (size_t i = 0; i < sizeof table; ++i) table.bytes[i] = kLevels[i % 16] + 128;
    return table;
  }();
  return (BitVec)look_up_bytes(load<ShortVec>(&kTable), (ShortVec)codes);
}

// Word 0 is the scale and the minimum, and the codes follow.
struct Q4_1 : Defaults {
  static constexpr int kBytes = 20, kBlocks = 1;
  static constexpr bool kHasNibbles = true;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned) { return {from.fp16(0, 0), -from.fp16(0, 1)}; }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned, int quad) { return nibbles(from, 1, quad); }
};

// Word 0 has the codes' fifth bits.
struct Q5_0 : Defaults {
  static constexpr int kBytes = 22, kBlocks = 1, kLoneAt = 0;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned) { return {from.lone_fp16(5), 16 * from.lone_fp16(5)}; }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned, int quad) {
    return nibbles(from, 1, quad) | fifth_bits(from.word(0), quad);
  }
};

// As Q4_1, with the fifth bits in word 1.
struct Q5_1 : Defaults {
  static constexpr int kBytes = 24, kBlocks = 1;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) { return Q4_1::scales(from, block); }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned, int quad) {
    return nibbles(from, 2, quad) | fifth_bits(from.word(1), quad);
  }
};

// Words 0 to 3 have a factor and a minimum, of a nibble each, for every 16 steps. Word 20 has their two scales.
struct Q2_K : Defaults {
  static constexpr int kBytes = 84;
  static constexpr bool kHasFactors = true, kHasFirstOffset = true;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) {
    const BitVec first = from.byte(0, 2 * block), second = from.byte(0, 2 * block + 1);
    const Vec unit = from.fp16(20, 1);
    return {from.fp16(20, 0), unit * to_float(second >> 4), unit * to_float((first >> 4) - (second >> 4)),
            {first & 15, second & 15}};
  }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned block, int quad) {
    return from.fields(4 + block / 4 * 8 + quad, block % 4 * 2, 2);
  }
};

// Words 0 to 7 have the codes' third bits, and words 24 to 26 a 6-bit factor for every 16 steps.
struct Q3_K : Defaults {
  static constexpr int kBytes = 110, kLoneAt = 108, kMiddle = 4;
  static constexpr bool kHasFactors = true;
  static TONNAGE_INLINE BitVec factor(Structs from, unsigned index) {
    return ((from.byte(24, index % 8) >> index / 8 * 4 & 15) | (from.byte(26, index % 4) >> index / 4 * 2 & 3) << 4) -
           32;
  }
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) {
    return {.scale = from.lone_fp16(27), .factors = {factor(from, 2 * block), factor(from, 2 * block + 1)}};
  }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned block, int quad) {
    return from.fields(8 + block / 4 * 8 + quad, block % 4 * 2, 2) | from.fields(quad, block, 1, 2);
  }
};

// Words 1 to 3 have a scale and a minimum, of 6 bits each, for every block. Word 0 has their two units.
struct Q4_K : Defaults {
  static constexpr int kBytes = 144;
  static constexpr bool kHasNibbles = true;
  static TONNAGE_INLINE Vec six_bits(Structs from, unsigned block, int is_minimum) {
    const BitVec own = from.word(1 + is_minimum) >> block % 4 * 8;
    if (block < 4) return to_float(own & 63);
    return to_float((from.word(3) >> (block % 4 * 8 + 4 * is_minimum) & 15) | (own >> 2 & 48));
  }
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) {
    return {from.fp16(0, 0) * six_bits(from, block, 0), from.fp16(0, 1) * six_bits(from, block, 1)};
  }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned block, int quad) {
    return from.fields(4 + block / 2 * 8 + quad, block % 2 * 4, 4);
  }
};

// As Q4_K, with the fifth bits in words 4 to 11.
struct Q5_K : Defaults {
  static constexpr int kBytes = 176;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) { return Q4_K::scales(from, block); }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned block, int quad) {
    return from.fields(12 + block / 2 * 8 + quad, block % 2 * 4, 4) | from.fields(4 + quad, block, 1, 4);
  }
};

// Words 32 to 47 have the codes' two high bits, and words 48 to 51 a signed byte's factor for every 16 steps.
struct Q6_K : Defaults {
  static constexpr int kBytes = 210, kLoneAt = 208, kMiddle = 32;
  static constexpr bool kHasFactors = true;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) {
    const BitVec bytes = from.word(48 + block / 2) >> block % 2 * 16;
    return {.scale = from.lone_fp16(52),
            .factors = {(BitVec)((IntVec)(bytes << 24) >> 24), (BitVec)((IntVec)(bytes << 16) >> 24)}};
  }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned block, int quad) {
    return from.fields(block / 4 * 16 + block % 2 * 8 + quad, block / 2 % 2 * 4, 4) |
           from.fields(32 + block / 4 * 8 + quad, block % 4 * 2, 2, 4);
  }
};

struct IQ4_NL : Defaults {
  static constexpr int kBytes = 18, kBlocks = 1, kLoneAt = 0;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned) { return {from.lone_fp16(4), 128 * from.lone_fp16(4)}; }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned, int quad) { return levels(nibbles(from, 0, quad)); }
};

// Each block has a 6-bit scale: its low bits are in word 1, and its high bits in word 0, after their unit.
struct IQ4_XS : Defaults {
  static constexpr int kBytes = 136;
  static TONNAGE_INLINE Scales scales(Structs from, unsigned block) {
    const BitVec bits = (from.word(1) >> 4 * block & 15) | (from.word(0) >> (12 + 2 * block) & 48);
    const Vec scale = from.fp16(0, 0) * to_float(bits - 32);
    return {scale, 128 * scale};
  }
  static TONNAGE_INLINE BitVec codes(Structs from, unsigned block, int quad) {
    return levels(nibbles(from, 2 + 4 * block, quad));
  }
};

}  // namespace ggml

// Calls body(type), where `type` is an object of one of the classes above.
template <class Body>
TONNAGE_INLINE auto with_ggml_type(GgmlType type, Body body) {
  switch (type) {
    case GgmlType::q4_1: return body(ggml::Q4_1{});
    case GgmlType::q5_0: return body(ggml::Q5_0{});
    case GgmlType::q5_1: return body(ggml::Q5_1{});
    case GgmlType::q2_k: return body(ggml::Q2_K{});
    case GgmlType::q3_k: return body(ggml::Q3_K{});
    case GgmlType::q4_k: return body(ggml::Q4_K{});
    case GgmlType::q5_k: return body(ggml::Q5_K{});
    case GgmlType::q6_k: return body(ggml::Q6_K{});
    case GgmlType::iq4_nl: return body(ggml::IQ4_NL{});
    default: return body(ggml::IQ4_XS{});
  }
}

}  // namespace TONNAGE_BUILD
