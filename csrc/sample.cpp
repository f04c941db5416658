#include "sample.h"

#include "simd.h"

namespace TONNAGE_BUILD {
namespace {

// Weights are summed in groups of this many, so a draw skips most of them, and fp32 sums stay short.
constexpr int kGroup = 256;

float highest(const float* values, int count) {
  Vec row_max = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) row_max = max(load_some(values + i, count - i, -kInfinity), row_max);
  return max_of(row_max);
}

int index_of_highest(const float* values, int count) {
  int best_group = 0;
  float best = -kInfinity;
  for (int first = 0; first < count; first += kGroup) {
    const float row_max = highest(values + first, std::min(kGroup, count - first));
    if (row_max > best) best = row_max, best_group = first;
  }
  return (std::find(values + best_group, values + count, best) - values) % count;  // 0 if all are NaN
}

// The sum of term(values), where lanes past the end hold `fill`.
template <class Term>
double total(const float* values, int count, float fill, Term term) {
  double sum = 0;
  for (int first = 0; first < count; first += kGroup) {
    Vec part{};
    for (int i = first; i < std::min(first + kGroup, count); i += kLanes) {
      part += term(load_some(values + i, count - i, fill));
    }
    sum += sum_of(part);
  }
  return sum;
}

double sum_from(const float* weights, int count, float floor) {
  return total(weights, count, 0, [floor](Vec weight) { return weight >= floor ? weight : Vec{}; });
}

double count_from(const float* values, int count, float floor) {
  return total(values, count, -kInfinity, [floor](Vec value) { return value >= floor ? splat(1) : Vec{}; });
}

bool has_nan_or_overflow(const float* logits, int count) {
  return total(logits, count, 0, [](Vec logit) { return logit < kInfinity ? Vec{} : splat(1); }) > 0;
}

// The highest floor in [low, 1] that is still enough. Positive floats order as their bits do, so at most 30 halvings
// find it exactly, without sorting the vocabulary.
template <class Enough>
float highest_floor(float low, Enough enough) {
  uint32_t good = std::bit_cast<uint32_t>(low), bad = std::bit_cast<uint32_t>(1.0f) + 1;
  while (good + 1 < bad) {
    const uint32_t middle = good + (bad - good) / 2;
    (enough(std::bit_cast<float>(middle)) ? good : bad) = middle;
  }
  return std::bit_cast<float>(good);
}

bool penalizes(const SampleRequest& request) {
  return request.presence_penalty != 0 || request.frequency_penalty != 0 || request.repetition_penalty != 1;
}

void penalize(float* logits, int vocabulary, const SampleRequest& request, int32_t* seen) {
  std::fill_n(seen, vocabulary, 0);  // 1 + the count in the output, for any token of the history
  for (size_t i = 0; i < request.history.size(); ++i) {
    int32_t& count = seen[request.history[i]];
    count = std::max(count, 1) + (i >= request.prompt_tokens);
  }
  for (const int32_t token : request.history) {
    if (seen[token] == 0) continue;
    const int uses = seen[token] - 1;
    float& logit = logits[token];
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
    logit -= uses * request.frequency_penalty + (uses > 0) * request.presence_penalty;
    seen[token] = 0;
  }
}

// Token t is allowed if bit t % 32 of word t / 32 is set.
void copy_allowed(const float* logits, int vocabulary, std::span<const int32_t> mask, float* adjusted) {
  std::fill_n(adjusted, vocabulary, -kInfinity);
  for (size_t word = 0; word < mask.size(); ++word) {
    for (uint32_t bits = mask[word]; bits; bits &= bits - 1) {
      const size_t token = 32 * word + std::countr_zero(bits);
      if (token < size_t(vocabulary)) adjusted[token] = logits[token];
    }
  }
}

// Returns the logits with the request's changes: `adjusted`, or the originals if it makes none.
const float* adjust(const float* logits, int vocabulary, const SampleRequest& request, float* adjusted, int32_t* seen) {
  if (request.mask.empty() && request.bias_tokens.empty() && !penalizes(request)) return logits;
  if (request.mask.empty()) std::copy_n(logits, vocabulary, adjusted);
  else copy_allowed(logits, vocabulary, request.mask, adjusted);
  for (size_t i = 0; i < request.bias_tokens.size(); ++i) adjusted[request.bias_tokens[i]] += request.bias_values[i];
  if (penalizes(request)) penalize(adjusted, vocabulary, request, seen);
  return adjusted;
}

int choose(const float* logits, int vocabulary, const SampleRequest& request, float* weights) {
  const int best = index_of_highest(logits, vocabulary);
  const float row_max = logits[best];
  if (request.temperature == 0 || !std::isfinite(row_max)) return best;
  const float scale = kLog2E / request.temperature;
  for (int i = 0; i < vocabulary; i += kLanes) {
    store(weights + i, exp2((load_some(logits + i, vocabulary - i) - row_max) * scale));
  }

  float floor = std::max(request.min_p, 0x1p-126f);  // the likeliest token weighs 1
  if (request.top_k > 0) {
    floor = highest_floor(floor, [&](float from) { return count_from(weights, vocabulary, from) >= request.top_k; });
  }
  if (request.top_p < 1) {
    const double needed = request.top_p * sum_from(weights, vocabulary, floor);
    floor = highest_floor(floor, [&](float from) { return sum_from(weights, vocabulary, from) >= needed; });
  }

  double left = request.uniform * sum_from(weights, vocabulary, floor);
  for (int first = 0; first < vocabulary; first += kGroup) {
    const int count = std::min(kGroup, vocabulary - first);
    const double group_sum = sum_from(weights + first, count, floor);
    if (left < group_sum) {
      for (int token = first; token < first + count; ++token) {
        if (weights[token] >= floor && (left -= weights[token]) < 0) return token;
      }
    } else {
      left -= group_sum;
    }
  }
  return best;
}

void report(const float* logits, int vocabulary, size_t top_count, SampleResult& result) {
  const float row_max = highest(logits, vocabulary);
  const float lse = row_max + std::log(total(logits, vocabulary, -kInfinity,
                                             [row_max](Vec x) { return exp2((x - row_max) * kLog2E); }));
  const float logit = logits[result.token];
  result.logprob = logit - lse;
  result.rank = 1 + count_from(logits, vocabulary, std::nextafter(logit, kInfinity));

  std::vector<int>& top = result.top_tokens;
  for (int first = 0; first < vocabulary && top_count > 0; first += kGroup) {
    const int count = std::min(kGroup, vocabulary - first);
    if (top.size() == top_count && !(highest(logits + first, count) > logits[top.back()])) continue;
    for (int token = first; token < first + count; ++token) {
      if (top.size() == top_count) {
        if (!(logits[token] > logits[top.back()])) continue;
        top.pop_back();
      }
      top.insert(std::upper_bound(top.begin(), top.end(), token, [&](int a, int b) { return logits[a] > logits[b]; }),
                 token);
    }
  }
  for (const int token : top) result.top_logprobs.push_back(logits[token] - lse);
}

}  // namespace

size_t sample_scratch_bytes(int vocabulary) { return size_t(round_up(vocabulary, 16)) * 8; }

SampleResult sample(const float* logits, int vocabulary, const SampleRequest& request, std::byte* scratch) {
  float* work = reinterpret_cast<float*>(scratch);
  int32_t* seen = reinterpret_cast<int32_t*>(scratch + sample_scratch_bytes(vocabulary) / 2);
  SampleResult result;
  result.token = request.target >= 0
                     ? request.target
                     : choose(adjust(logits, vocabulary, request, work, seen), vocabulary, request, work);
  if (request.top_count >= 0) report(logits, vocabulary, request.top_count, result);
  if (has_nan_or_overflow(logits, vocabulary)) result.rank = kBrokenRank;
  return result;
}

}  // namespace TONNAGE_BUILD
