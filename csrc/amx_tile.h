// The inner loops on Intel's AMX, whose registers each hold up to 16 rows of 64 bytes. Only that build defines them.
#pragma once

#include "code_tile.h"

namespace TONNAGE_BUILD {

// A tile of 1 to 2 * kAmxRows rows, times blocks of bf16.
void multiply_bf16_on_amx(const Tile& tile, int rows);

// Whether a GEMM of so many rows with these quantized weights runs on AMX, which multiplies bytes. A 16-bit operand
// takes two products, so the sums are those of the vector kernels, to the bit. Scaling them is most of the work, so
// GGUF's types gain nothing, and with fewer than five rows the vector kernels keep up with memory.
inline bool uses_amx(const Packed& weight, int rows) { return kHasAmx && is_integer(weight.codes) && rows >= 5; }

// Turns the 16-bit values of `count` operands, `stride` bytes apart, into their low bytes and then their high bytes.
void split_operands(Codes codes, std::byte* operands, int count, size_t stride);
// Unpacks `count` blocks of a panel, with a byte for each code.
void unpack_to_bytes(const Packed& weight, const std::byte* panel, int first_block, int count, UnpackedBlock* to);
// A tile of 1 to kAmxRows rows, times such blocks.
void multiply_bytes_on_amx(const Tile& tile, const Packed& weight, int rows);

}  // namespace TONNAGE_BUILD
