// Filling a packed matrix while loading. Its buffer starts out zeroed, so its padding needs no writing.
#pragma once

#include "packed.h"
#include "thread_pool.h"

namespace TONNAGE_BUILD {

// A rectangle of a checkpoint's matrix, with a row for each output.
template <class T>
struct Piece {
  const T* data;
  ptrdiff_t row_stride, column_stride;
  int first_row, rows, first_column, columns;

  T operator()(int row, int column) const { return data[row * row_stride + column * column_stride]; }
};

// Whole rows of floats, which are quantized if the matrix has codes.
void pack_floats(Worker& worker, const Packed& to, int first_output, const std::byte* from, Format format, int rows);
// A word holds the codes of adjacent steps, the first one lowest.
void pack_codes(Worker& worker, const Packed& to, const Piece<uint32_t>& words);
// Here a word holds one step of eight rows, each at its nibble in `places`. `octets` has the shape and the place that
// the codes take, in rows and words; its data is [step][eight rows], `column_stride` apart, and begins `skipped` rows
// early.
void pack_codes_by_column(Worker& worker, const Packed& to, const Piece<uint32_t>& octets, const int* places,
                          int skipped);
// The fp16 scales, or the zero points.
void pack_scales(Worker& worker, const Packed& to, const Piece<float>& values, bool zeros);
// The scales of fp4 codes, and NVFP4's for whole rows.
void pack_scale_bytes(Worker& worker, const Packed& to, const Piece<uint8_t>& scales);
void pack_row_scales(const Packed& to, const Piece<float>& scales);
// Whole structs of a GGUF type, as the file has them.
void pack_structs(Worker& worker, const Packed& to, const Piece<uint8_t>& bytes);
// Moves the codes from the checkpoint's order of steps to the matrix's. A thread's scratch must hold a panel's codes.
void sort_steps(Worker& worker, const Packed& matrix);

}  // namespace TONNAGE_BUILD
