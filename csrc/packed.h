// A matrix in memory: panels of 32 outputs, each a run of blocks that a thread reads as one stream.
//
// In a quantized matrix, a header comes before each group of blocks: an fp16 scale for each output, then perhaps an
// fp16 zero point for each. A block of integer codes is [word][32 columns], where a 32-bit word holds a column's codes
// for 4 or 8 adjacent steps. A block of fp8 codes is like any block of that format.
//
// A block of fp4 codes is like one of int4 codes. Its header holds two lines of a byte for each output: MXFP4's scales
// for two blocks, or NVFP4's for the halves of one. An NVFP4 panel ends with an fp32 scale for each output.
//
// GGUF's types have no header: a group of blocks is one struct of each output (ggml_types.h).
#pragma once

#include "ggml_types.h"

namespace TONNAGE_BUILD {

// All codes but fp8 multiply rows that are rounded to 16 bits; with `_a8`, which is faster, to 8.
enum class Codes { none, int4, int4_a8, int8, fp8, fp4, ggml, ggml_a8 };

constexpr bool is_integer(Codes codes) {
  return codes == Codes::int4 || codes == Codes::int4_a8 || codes == Codes::int8;
}
constexpr bool is_ggml(Codes codes) { return codes == Codes::ggml || codes == Codes::ggml_a8; }

// Scales are stored times this, which makes every scale from 2e-7 up a normal fp16, and undoes fp8's widening.
constexpr float kScaleGain = widening_scale(Format::fp8_e4m3);
constexpr int kScalesBytes = kBlock * sizeof(uint16_t);

constexpr int code_bits(Codes codes) { return codes == Codes::int8 || codes == Codes::fp8 ? 8 : 4; }
constexpr int operand_bits(Codes codes) { return codes == Codes::int4_a8 || codes == Codes::ggml_a8 ? 8 : 16; }
constexpr int word_codes(Codes codes) { return 32 / code_bits(codes); }
constexpr int block_bytes(Codes codes) { return kBlock * kBlock * code_bits(codes) / 8; }
constexpr float middle_code(Codes codes) { return codes == Codes::fp8 ? 0 : 1 << (code_bits(codes) - 1); }

// Twice the value of each E2M1 code.
constexpr int8_t kDoubledFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// Where a step's code lies in its word: so that a shift and a mask leave adjacent steps, each as wide as an operand.
constexpr int code_shift(Codes codes, int step) {
  const int together = 32 / operand_bits(codes), within = step % word_codes(codes);
  return within % together * operand_bits(codes) + within / together * code_bits(codes);
}

// Calls body(constant), where `constant()` is the kind of codes at compile time.
template <class Body>
TONNAGE_INLINE auto with_codes(Codes codes, Body body) {
  switch (codes) {
    case Codes::int4: return body(std::integral_constant<Codes, Codes::int4>{});
    case Codes::int4_a8: return body(std::integral_constant<Codes, Codes::int4_a8>{});
    case Codes::int8: return body(std::integral_constant<Codes, Codes::int8>{});
    case Codes::fp4: return body(std::integral_constant<Codes, Codes::fp4>{});
    case Codes::ggml: return body(std::integral_constant<Codes, Codes::ggml>{});
    case Codes::ggml_a8: return body(std::integral_constant<Codes, Codes::ggml_a8>{});
    default: return body(std::integral_constant<Codes, Codes::fp8>{});
  }
}

// In a gated matrix, a panel holds 16 gate outputs and the 16 that they gate.
struct Packed {
  std::byte* data;
  Format format;  // unless it has codes
  int outputs, inputs;
  bool gated;
  int experts;  // of a grouped GEMM; they lie one after another
  Codes codes;
  GgmlType ggml_type;
  int group_blocks;  // after each header
  bool zero_points;
  const int32_t* order;  // step i multiplies input order[i]; none: input i
  // With `slots`, expert i lies slots[i] * slot_bytes after `data`, and so do its column order and its biases.
  const int32_t* slots = nullptr;
  size_t slot_bytes = 0;

  int blocks() const { return ceil_div(inputs, kBlock); }
  int groups() const { return ceil_div(blocks(), group_blocks); }
  int panels() const { return gated ? ceil_div(outputs / 2, kBlock / 2) : ceil_div(outputs, kBlock); }
  int header_bytes() const { return codes == Codes::none || is_ggml(codes) ? 0 : kScalesBytes << zero_points; }
  int block_size() const {
    if (is_ggml(codes)) return with_ggml_type(ggml_type, [](auto type) { return kBlock * type.kBytes / type.kBlocks; });
    return codes == Codes::none ? block_bytes(format) : block_bytes(codes);
  }
  size_t row_scales_offset() const { return size_t(blocks()) * block_size() + groups() * header_bytes(); }
  size_t panel_bytes() const { return row_scales_offset() + (is_nvfp4() ? kBlock * sizeof(float) : 0); }
  bool is_nvfp4() const { return codes == Codes::fp4 && group_blocks == 1; }

  std::byte* panel(int index) const { return data + index * panel_bytes(); }
  size_t header_offset(int group) const { return group * (header_bytes() + size_t(group_blocks) * block_size()); }
  size_t scale_bytes_offset(int line) const { return header_offset(line / 2) + line % 2 * kBlock; }
  size_t block_offset(int block) const {
    return size_t(block) * block_size() + (block / group_blocks + 1) * header_bytes();
  }

  Packed expert(int index) const {
    Packed one = *this;
    one.data = slots ? data + slots[index] * slot_bytes : panel(index * panels());
    one.order = of_expert(order, index, inputs);
    return one;
  }

  // An expert's `count` values, of an array that has as many for each.
  template <class T>
  const T* of_expert(const T* values, int index, int count) const {
    if (!values) return nullptr;
    return values + (slots ? slots[index] * (slot_bytes / sizeof(T)) : size_t(index) * count);
  }

  // 32 * panel + column
  int slot(int output) const {
    if (!gated) return output;
    const int up = output >= outputs / 2, within = output - up * (outputs / 2);
    return within / (kBlock / 2) * kBlock + up * (kBlock / 2) + within % (kBlock / 2);
  }
};

}  // namespace TONNAGE_BUILD
