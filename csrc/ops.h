// The operations that can be recorded. Each holds fixed addresses; what changes between steps (row counts, positions,
// page tables) is read from the step's buffers when it runs. tonnage/kernels/interface.py says what each computes.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "packed.h"
#include "thread_pool.h"

namespace TONNAGE_BUILD {

// Activations: fp32, a row for each token. A row may be cut into heads, or into a token's choices of experts.
struct Rows {
  float* data;
  ptrdiff_t stride;
  int width;  // of a head
  int heads = 1;
  ptrdiff_t head_stride = 0;

  float* operator[](ptrdiff_t row) const { return data + row * stride; }
  float* at(ptrdiff_t row, int head) const { return data + row * stride + head * head_stride; }
};

enum class Update { set, add, multiply };

TONNAGE_INLINE void update_some(Update update, float* to, Vec values, int count) {
  if (update == Update::add) values += load_some(to, count);
  if (update == Update::multiply) values *= load_some(to, count);
  store_some(to, values, count);
}

struct Norm {
  const float* weight = nullptr;  // none: the rows pass unchanged
  float eps = 0;

  // What a row, less its `mean`, is multiplied by, besides the weight.
  float factor(const float* row, int width, float mean = 0) const {
    Vec even{}, odd{};  // two sums, as each product waits for the one before
    int i = 0;
    for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
      const Vec first = load(row + i) - mean, second = load(row + i + kLanes) - mean;
      even += first * first;
      odd += second * second;
    }
    float squares = sum_of(even + odd);
    for (; i < width; ++i) squares += (row[i] - mean) * (row[i] - mean);
    return 1 / std::sqrt(squares / width + eps);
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
// A latent cache has no values: the first `latent` steps of a key serve as its value.
struct Cache {
  std::byte* data;
  ptrdiff_t page_stride;
  Format format;
  int heads, head_dim, latent;
  const int32_t* span_count;
  const Span* spans;
  const PageRange* ranges;  // one for each span
  const int32_t* slots;

  int blocks() const { return ceil_div(head_dim, kBlock); }
  int value_dim() const { return latent ? latent : head_dim; }
  int vectors() const { return latent ? 1 : 2; }
  size_t values_offset() const { return size_t(blocks()) * block_bytes(format); }
  size_t scales_offset() const { return vectors() * values_offset(); }
  size_t head_bytes() const {
    return scales_offset() + (format == Format::int8 ? vectors() * kBlock * sizeof(float) : 0);
  }
};

// One recurrent state of one layer: a block of floats for each head, in the pages of each sequence.
struct State {
  std::byte* pages;
  ptrdiff_t page_stride, block_bytes;
  int page_blocks, first_block, sequence_pages;
  const int32_t* span_count;
  const Span* spans;
  const int32_t* slots;

  float* block(int sequence, int index) const {
    const int number = first_block + index;
    std::byte* page = pages + slots[sequence * sequence_pages + number / page_blocks] * page_stride;
    return reinterpret_cast<float*>(page + number % page_blocks * block_bytes);
  }
};

enum class Activation { none, silu, gelu, gelu_tanh, sigmoid, relu2, clamped_swiglu };  // the last, in a gated GEMM

TONNAGE_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::silu) return x * sigmoid(x);
  if (activation == Activation::gelu) return gelu(x);
  if (activation == Activation::sigmoid) return sigmoid(x);
  if (activation == Activation::relu2) return x * max(Vec{}, x);
  return x * sigmoid(1.5957691216057308f * (x + 0.044715f * x * x * x));  // 2 sqrt(2 / pi)
}

struct Linear {
  const int32_t* rows;
  Rows out, in;
  const int32_t* select;         // rows of `in` to take; none: the first ones
  const int32_t *order, *starts;  // a grouped GEMM's routes; none: an expert for each head
  Norm norm;
  Packed weight;
  const float* bias;
  Activation activation;
  float alpha, limit;  // of a clamped SwiGLU
  float cap;           // 0: none
  Update update;
  std::byte* shared;  // scratch for the packed rows

  static size_t scratch_bytes();
  void operator()(Worker& worker) const;
};

struct NormAdd {
  const int32_t* rows;
  Rows out, in;
  Norm norm;
  int weight_stride;  // from one head's weights to the next's; 0 if they share them
  const float* bias;  // makes the norm a layer normalization
  float scale, keep;

  void operator()(Worker& worker) const;
};

struct ActAndMul {
  const int32_t* rows;
  Rows out, in;
  Activation activation;

  void operator()(Worker& worker) const;
};

struct MoeRoute {
  const int32_t* rows;
  Rows weights, logits;
  int32_t *order, *starts;
  int32_t* chosen;  // scratch for each choice's expert
  const float *bias, *scales;  // by expert; either may be none
  bool sigmoid, normalize;
  float scale;
  int groups, top_groups, group_best;

  size_t scratch_bytes() const;
  void operator()(Worker& worker) const;
};

struct MoeCombine {
  const int32_t* rows;
  Rows out, expert_out, weights;
  Update update;

  void operator()(Worker& worker) const;
};

struct LinearAttention {
  Rows out, qkv;
  std::vector<float> decays;
  State state;

  void operator()(Worker& worker) const;
};

struct CausalConv {
  Rows x;  // a head is a group of channels
  const float *weights, *bias;  // the bias may be none
  int taps;
  Activation activation;
  State state;

  void operator()(Worker& worker) const;
};

struct GatedDeltaRule {
  Rows out, queries, keys, values, b, a;  // all by key head
  const float *a_log, *dt_bias;
  float eps;
  State state;

  size_t scratch_bytes() const;
  void operator()(Worker& worker) const;
};

struct SelectiveScan {
  Rows out, x, z, b, c, dt;  // all by group
  const float *a_log, *dt_bias, *d;
  float min_dt, max_dt;
  State state;

  size_t scratch_bytes() const;
  void operator()(Worker& worker) const;
};

struct ApplyGate {
  const int32_t* rows;
  Rows out, gates;
  Activation activation;
  Norm norm;
  int run;  // the values that are normalized together; without a norm, a whole head

  void operator()(Worker& worker) const;
};

struct Embed {
  const int32_t* rows;
  Rows out;
  const int32_t* tokens;
  Packed table;
  int first_token;
  Update update;

  void operator()(Worker& worker) const;
};

struct RopeCosSin {
  const int32_t* rows;
  Rows out;  // the cosines, then the sines
  const int32_t *positions, *lengths;
  std::vector<float> frequencies, long_frequencies;
  std::vector<int> axis_starts;  // by pair: where its axis begins in `positions`
  int short_tokens;
  float amplitude;

  void operator()(Worker& worker) const;
};

struct RopeAndCache {
  Rows queries, keys, values, cos_sin;  // cos_sin of no width: no rotation; keys of no width: nothing is cached
  bool interleaved;
  Cache cache;

  void operator()(Worker& worker) const;
};

struct Attend {
  Rows out, lse, queries;
  Cache cache;
  float scale, cap;  // cap and window: 0 is none
  int window;
  const float* sinks;  // by query head, or none
  Rows distance_bias;  // [query head, distance], or none
  bool merge, causal;
  const int32_t* last_visible;  // by row, or null
  std::span<std::byte> shared;  // scratch for the partial results of a split

  size_t scratch_bytes() const;
  void operator()(Worker& worker) const;
};

}  // namespace TONNAGE_BUILD
