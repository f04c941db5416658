// Linear attention. A head's state lies in strips of 32 value columns; one strip stays in L1 for all of a step's rows.
#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

constexpr int kVectors = kBlock / kLanes;

void advance_strip(const LinearAttention& op, const Span& span, int head, int column, float* strip) {
  const int size = op.out.width;
  const float decay = op.decays[head];
  if (span.first_position == 0) std::fill_n(strip, size * kBlock, 0.0f);
  for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
    const float *query = op.qkv.at(row, head), *key = query + size, *value = key + size;
    Vec values[kVectors], sums[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) values[v] = load_some(value + column + v * kLanes, size - column - v * kLanes);
    for (int i = 0; i < size; ++i) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec state = decay * load(strip + i * kBlock + v * kLanes) + key[i] * values[v];
        store(strip + i * kBlock + v * kLanes, state);
        sums[v] += query[i] * state;
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      store_some(op.out.at(row, head) + column + v * kLanes, sums[v], size - column - v * kLanes);
    }
  }
}

}  // namespace

void LinearAttention::operator()(Worker& worker) const {
  worker.parallel_for(*state.span_count * out.heads, [&](int item) {
    const int sequence = item / out.heads, head = item % out.heads;
    for (int column = 0; column < out.width; column += kBlock) {
      advance_strip(*this, state.spans[sequence], head, column, state.block(sequence, head) + column * out.width);
    }
  });
}

}  // namespace TONNAGE_BUILD
