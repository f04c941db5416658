// Rotary embeddings, fused with the write of new keys and values to their pages.
#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

void rotate(float* __restrict head, const float* __restrict cos_sin, int pairs, bool interleaved) {
  const auto rotate_pair = [&](int pair, float& a, float& b) {
    const float x = a, y = b, cos = cos_sin[pair], sin = cos_sin[pairs + pair];
    a = x * cos - y * sin;
    b = y * cos + x * sin;
  };
  if (interleaved) {
    for (int pair = 0; pair < pairs; ++pair) rotate_pair(pair, head[2 * pair], head[2 * pair + 1]);
  } else {
    for (int pair = 0; pair < pairs; ++pair) rotate_pair(pair, head[pair], head[pairs + pair]);
  }
}

bool has_nan(const float* vector, int size) {
  return std::any_of(vector, vector + size, [](float value) { return std::isnan(value); });
}

// Records the scale that maps the vector onto -127...127, and returns its inverse.
float choose_scale(const float* vector, int size, float& scale) {
  float largest = 0;
  for (int i = 0; i < size; ++i) largest = std::max(largest, std::fabs(vector[i]));
  scale = has_nan(vector, size) ? NAN : largest / 127;
  return largest > 0 ? 127 / largest : 0;
}

template <Format F>
void store_token(const Cache& cache, std::byte* head, int token, const float* key, const float* value) {
  float key_factor = 1, value_factor = 1;
  if constexpr (F == Format::int8) {
    float* scales = reinterpret_cast<float*>(head + cache.scales_offset());
    key_factor = choose_scale(key, cache.head_dim, scales[token]);
    if (value) value_factor = choose_scale(value, cache.head_dim, scales[kBlock + token]);
  }
  Bits<F>* keys = reinterpret_cast<Bits<F>*>(head);
  Bits<F>* values = reinterpret_cast<Bits<F>*>(head + cache.values_offset());
  const unsigned size = cache.head_dim;
  for (unsigned i = 0; i < size; ++i) keys[place<F>(i, token)] = encode<F>(key[i] * key_factor);
  for (unsigned i = 0; value && i < size; ++i) {
    values[place<F>(i / kBlock * kBlock + token, i % kBlock)] = encode<F>(value[i] * value_factor);
  }
}

// Rows of one sequence that lie in one page.
void rope_and_cache(const RopeAndCache& op, std::byte* page, int first_row, int first_token, int rows) {
  const Cache& cache = op.cache;
  const int size = cache.head_dim, pairs = op.cos_sin.width / 2;
  // Unused places are multiplied by zero, so they must not keep another request's infinities.
  const bool caches = op.keys.width > 0;
  if (caches && first_token == 0) std::memset(page, 0, cache.heads * cache.head_bytes());
  for (int row = first_row; row < first_row + rows; ++row) {
    for (const Rows& heads : {op.queries, op.keys}) {
      for (int i = cache.latent; i < heads.width; i += size) {
        rotate(heads[row] + i, op.cos_sin[row], pairs, op.interleaved);
      }
    }
    if (!caches) continue;
    // widen() reads e4m3's NaN as a number, so the query carries it on.
    if (cache.format == Format::fp8_e4m3 &&
        (has_nan(op.keys[row], op.keys.width) || (!cache.latent && has_nan(op.values[row], op.values.width)))) {
      op.queries[row][0] = NAN;
    }
    with_format(cache.format, [&](auto constant) {
      for (int head = 0; head < cache.heads; ++head) {
        store_token<constant()>(cache, page + head * cache.head_bytes(), first_token + row - first_row,
                                op.keys[row] + head * size, cache.latent ? nullptr : op.values[row] + head * size);
      }
    });
  }
}

}  // namespace

void RopeCosSin::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) {
    const auto& inv_freq = !long_frequencies.empty() && lengths[row] > short_tokens ? long_frequencies : frequencies;
    for (size_t pair = 0; pair < frequencies.size(); ++pair) {
      const float angle = float(positions[axis_starts[pair] + row]) * inv_freq[pair];  // in fp32, as in training
      out[row][pair] = std::cos(angle) * amplitude;
      out[row][frequencies.size() + pair] = std::sin(angle) * amplitude;
    }
  });
}

void RopeAndCache::operator()(Worker& worker) const {
  if (*cache.span_count == 0) return;
  const std::span spans(cache.spans, *cache.span_count);
  // The first of a page's rows does the work of them all.
  worker.parallel_for(spans.back().first_row + spans.back().rows, [&](int row) {
    const int sequence = std::ranges::upper_bound(spans, row, {}, &Span::first_row) - spans.begin() - 1;
    const Span& span = spans[sequence];
    const PageRange& range = cache.ranges[sequence];
    const int done = row - span.first_row, position = span.first_position + done, token = position % kBlock;
    if (done > 0 && token > 0) return;
    std::byte* page = cache.data + cache.slots[range.offset + position / kBlock - range.first_page] * cache.page_stride;
    rope_and_cache(*this, page, row, token, std::min(kBlock - token, span.rows - done));
  });
}

}  // namespace TONNAGE_BUILD
