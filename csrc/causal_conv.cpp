// The depthwise causal convolution. Its state holds what the rows so far add to each of the next taps - 1 outputs, so a
// row can be overwritten as soon as it is read.
#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

// The channels of one item of work. Their weights and state stay in L1 for all of a span's rows.
constexpr int kChannels = 256;
// Rows lie many pages apart, where the processor's prefetcher does not follow.
constexpr int kRowsAhead = 4;

// `pending` is [output, channel of the group], with the next output first.
TONNAGE_INLINE void convolve(const CausalConv& op, const Span& span, int group, int first, int count, float* pending,
                             int taps, Activation activation) {
  const int width = op.x.width, tap_stride = op.x.heads * width, end = span.first_row + span.rows;
  const float* weights = op.weights + group * width + first;
  const float* bias = op.bias ? op.bias + group * width + first : nullptr;
  for (int output = 0; span.first_position == 0 && output < taps - 1; ++output) {
    std::fill_n(pending + output * width, count, 0.0f);
  }
  for (int row = span.first_row; row < end; ++row) {
    float* values = op.x.at(row, group) + first;
    const float* ahead = op.x.at(std::min(row + kRowsAhead, end - 1), group) + first;
    for (int i = 0, left = count; left > 0; i += kLanes, left -= kLanes) {
      prefetch_to_write(ahead + i);
      const Vec x = load_some(values + i, left);
      const auto sum = [&](int output) {
        const Vec term = x * load_some(weights + (taps - 1 - output) * tap_stride + i, left);
        return output < taps - 1 ? term + load_some(pending + output * width + i, left) : term;
      };
      const Vec result = activate(activation, bias ? sum(0) + load_some(bias + i, left) : sum(0));
      for (int output = 1; output < taps; ++output) store_some(pending + (output - 1) * width + i, sum(output), left);
      store_some(values + i, result, left);
    }
  }
}

}  // namespace

void CausalConv::operator()(Worker& worker) const {
  const int sequences = *state.span_count, pieces = ceil_div(x.width, kChannels);
  // Sequences vary fastest, so that each thread's range has its share of the long ones.
  worker.parallel_for(x.heads * pieces * sequences, [&](int item) {
    const int sequence = item % sequences, group = item / sequences / pieces;
    const int first = item / sequences % pieces * kChannels, count = std::min(kChannels, x.width - first);
    const Span& span = state.spans[sequence];
    float* pending = state.block(sequence, group) + first;
    // The usual cases are compiled apart, with their loops unrolled.
    if (count == kChannels && taps == 4 && activation == Activation::silu) {
      convolve(*this, span, group, first, kChannels, pending, 4, Activation::silu);
    } else if (count == kChannels && taps == 3 && activation == Activation::none) {
      convolve(*this, span, group, first, kChannels, pending, 3, Activation::none);
    } else {
      convolve(*this, span, group, first, count, pending, taps, activation);
    }
  });
}

}  // namespace TONNAGE_BUILD
