// The operations that can be recorded. Each holds fixed addresses; what changes between steps (row counts, positions,
// page tables) is read from the step's buffers when it runs. tonnage/kernels/interface.py says what each computes.
#pragma once

#include <span>
#include <vector>

#include "formats.h"
#include "team.h"

namespace TONNAGE_BUILD {

// Activations: fp32, a row for each token.
struct Rows {
  float* data;
  ptrdiff_t stride;
  int width;

  float* operator[](ptrdiff_t row) const { return data + row * stride; }
};

// A matrix in panels of 32 outputs; a panel is a run of blocks. In a gated matrix a panel holds 16 gate outputs and
// the 16 that they gate.
struct Packed {
  std::byte* data;
  Format format;
  int outputs, inputs;
  bool gated;

  int blocks() const { return ceil_div(inputs, kBlock); }
  int panels() const { return gated ? ceil_div(outputs / 2, kBlock / 2) : ceil_div(outputs, kBlock); }
  size_t panel_bytes() const { return size_t(blocks()) * block_bytes(format); }
  std::byte* panel(int index) const { return data + index * panel_bytes(); }

  // 32 * panel + column
  int slot(int output) const {
    if (!gated) return output;
    const int up = output >= outputs / 2, within = output - up * (outputs / 2);
    return within / (kBlock / 2) * kBlock + up * (kBlock / 2) + within % (kBlock / 2);
  }
};

struct Norm {
  const float* weight = nullptr;  // none: the rows pass unchanged
  float eps = 0;

  // What a row is multiplied by, besides the weight.
  float factor(const float* row, int width) const {
    Vec squares{};
    for (int i = 0; i < width; i += kLanes) {
      const Vec values = load_some(row + i, width - i);
      squares += values * values;
    }
    return 1 / std::sqrt(sum_of(squares) / width + eps);
  }
};

// One sequence's rows in the step.
struct Span {
  int32_t first_row, rows, first_position;
};

// Pages first_page to first_page + pages - 1 of one sequence lie in slots[offset...]; a negative slot is left out.
struct PageRange {
  int32_t offset, first_page, pages;
};

// One layer's share of the pages. For each head, a page holds the keys as blocks whose columns are its 32 tokens, then
// the values as blocks whose steps are the tokens. In int8, a scale for each key and each value follows.
struct Cache {
  std::byte* data;
  ptrdiff_t page_stride;
  Format format;
  int heads, head_dim;
  const int32_t* span_count;
  const Span* spans;
  const PageRange* ranges;  // one for each span
  const int32_t* slots;

  int blocks() const { return ceil_div(head_dim, kBlock); }
  size_t values_offset() const { return size_t(blocks()) * block_bytes(format); }
  size_t scales_offset() const { return 2 * values_offset(); }
  size_t head_bytes() const { return scales_offset() + (format == Format::int8 ? 2 * kBlock * sizeof(float) : 0); }
};

enum class Activation { none, silu, gelu_tanh };

struct Linear {
  const int32_t* rows;
  Rows out, in;
  const int32_t* select;  // rows of `in` to take; none: the first ones
  Norm norm;
  Packed weight;
  const float* bias;
  Activation activation;
  bool accumulate;
  std::byte* shared;  // scratch for the packed rows

  static size_t scratch_bytes();
  void operator()(Worker& worker) const;
};

struct Embed {
  const int32_t* rows;
  Rows out;
  const int32_t* tokens;
  Packed table;

  void operator()(Worker& worker) const;
};

struct Angles {
  const int32_t* rows;
  Rows out;  // the cosines, then the sines
  const int32_t* positions;
  std::vector<float> frequencies;
  float amplitude;

  void operator()(Worker& worker) const;
};

struct RotateAndStore {
  Rows queries, keys, values, angles;
  bool interleaved;
  Cache cache;

  void operator()(Worker& worker) const;
};

struct Attend {
  Rows out, log_sums, queries;
  Cache cache;
  float scale;
  int window;  // 0: none
  bool merge;
  std::span<std::byte> shared;  // scratch for the partial results of a split

  size_t scratch_bytes() const;
  void operator()(Worker& worker) const;
};

// Copies `rows` rows of a checkpoint's matrix to outputs first_output... of `to`, whose padding is already zero.
void pack(Worker& worker, const Packed& to, int first_output, const std::byte* from, Format format, int rows);

}  // namespace TONNAGE_BUILD
