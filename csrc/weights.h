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
// AWQ's words hold one step of eight rows, the even ones first. `octets` has the shape and the place that the codes
// take, in rows and words; its data is [step][eight rows], `column_stride` apart, and begins `skipped` rows early.
void pack_awq_codes(Worker& worker, const Packed& to, const Piece<uint32_t>& octets, int skipped);
void pack_scales(Worker& worker, const Packed& to, const Piece<float>& scales, const Piece<float>* zeros);
// Moves the codes from the checkpoint's order of steps to the matrix's. A thread's scratch must hold a panel's codes.
void sort_steps(Worker& worker, const Packed& matrix);

}  // namespace TONNAGE_BUILD
