// The inner loop for GGUF's types. A lone row decodes the weights as it multiplies them. More rows share the decoding:
// a run of blocks is unpacked into a form that is the same for every type, and the tiles pass over that.
#pragma once

#include "code_tile.h"

namespace TONNAGE_BUILD {

// Unpacks `count` blocks, from the start of a struct.
void unpack_ggml(const Packed& weight, const std::byte* structs, int count, UnpackedBlock* to);
// One output's weights, of a block that was unpacked for 16-bit operands.
void dequantize_column(const UnpackedBlock& block, int column, float* to);

}  // namespace TONNAGE_BUILD
