#include "sample.h"

#include "simd.h"

namespace TONNAGE_BUILD {
namespace {

// Weights are summed in groups of this many, so a draw skips most of them, and fp32 sums stay short.
constexpr int kGroup = 256;

float highest(const float* values, int count) {
  Vec peak = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) peak = max(load_some(values + i, count - i, -kInfinity), peak);
  return max_of(peak);
}

int index_of_highest(const float* values, int count) {
  int best_group = 0;
  float best = -kInfinity;
  for (int first = 0; first < count; first += kGroup) {
    const float peak = highest(values + first, std::min(kGroup, count - first));
    if (peak > best) best = peak, best_group = first;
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

double mass_from(const float* weights, int count, float floor) {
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

bool penalizes(const Draw& draw) {
  return draw.presence_penalty != 0 || draw.frequency_penalty != 0 || draw.repetition_penalty != 1;
}

void penalize(float* logits, int vocabulary, const Draw& draw, int32_t* seen) {
  std::fill_n(seen, vocabulary, 0);  // 1 + the count in the output, for any token of the history
  for (size_t i = 0; i < draw.history.size(); ++i) {
    int32_t& count = seen[draw.history[i]];
    count = std::max(count, 1) + (i >= draw.prompt_tokens);
  }
  for (const int32_t token : draw.history) {
    if (seen[token] == 0) continue;
    const int uses = seen[token] - 1;
    float& logit = logits[token];
    logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
    logit -= uses * draw.frequency_penalty + (uses > 0) * draw.presence_penalty;
    seen[token] = 0;
  }
}

// Returns the logits with the request's changes: `adjusted`, or the originals if it makes none.
const float* adjust(const float* logits, int vocabulary, const Draw& draw, float* adjusted, int32_t* seen) {
  if (draw.allowed.empty() && draw.bias_tokens.empty() && !penalizes(draw)) return logits;
  if (draw.allowed.empty()) std::copy_n(logits, vocabulary, adjusted);
  else std::fill_n(adjusted, vocabulary, -kInfinity);
  for (const int32_t token : draw.allowed) adjusted[token] = logits[token];
  for (size_t i = 0; i < draw.bias_tokens.size(); ++i) adjusted[draw.bias_tokens[i]] += draw.bias_values[i];
  if (penalizes(draw)) penalize(adjusted, vocabulary, draw, seen);
  return adjusted;
}

int choose(const float* logits, int vocabulary, const Draw& draw, float* weights) {
  const int best = index_of_highest(logits, vocabulary);
  const float peak = logits[best];
  if (draw.temperature == 0 || !std::isfinite(peak)) return best;
  const float scale = kLog2E / draw.temperature;
  for (int i = 0; i < vocabulary; i += kLanes) {
    store(weights + i, exp2((load_some(logits + i, vocabulary - i) - peak) * scale));
  }

  float floor = std::max(draw.min_p, 0x1p-126f);  // the likeliest token weighs 1
  if (draw.top_k > 0) {
    floor = highest_floor(floor, [&](float from) { return count_from(weights, vocabulary, from) >= draw.top_k; });
  }
  if (draw.top_p < 1) {
    const double needed = draw.top_p * mass_from(weights, vocabulary, floor);
    floor = highest_floor(floor, [&](float from) { return mass_from(weights, vocabulary, from) >= needed; });
  }

  double left = draw.uniform * mass_from(weights, vocabulary, floor);
  for (int first = 0; first < vocabulary; first += kGroup) {
    const int count = std::min(kGroup, vocabulary - first);
    const double mass = mass_from(weights + first, count, floor);
    if (left < mass) {
      for (int token = first; token < first + count; ++token) {
        if (weights[token] >= floor && (left -= weights[token]) < 0) return token;
      }
    } else {
      left -= mass;
    }
  }
  return best;
}

void report(const float* logits, int vocabulary, size_t top_count, Drawn& drawn) {
  const float peak = highest(logits, vocabulary);
  const float log_sum =
      peak + std::log(total(logits, vocabulary, -kInfinity, [peak](Vec x) { return exp2((x - peak) * kLog2E); }));
  const float logit = logits[drawn.token];
  drawn.logprob = logit - log_sum;
  drawn.rank = 1 + count_from(logits, vocabulary, std::nextafter(logit, kInfinity));

  std::vector<int>& top = drawn.top_tokens;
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
  for (const int token : top) drawn.top_logprobs.push_back(logits[token] - log_sum);
}

}  // namespace

size_t sample_scratch_bytes(int vocabulary) { return size_t(round_up(vocabulary, 16)) * 8; }

Drawn sample(const float* logits, int vocabulary, const Draw& draw, std::byte* scratch) {
  float* work = reinterpret_cast<float*>(scratch);
  int32_t* seen = reinterpret_cast<int32_t*>(scratch + sample_scratch_bytes(vocabulary) / 2);
  Drawn drawn;
  drawn.token =
      draw.target >= 0 ? draw.target : choose(adjust(logits, vocabulary, draw, work, seen), vocabulary, draw, work);
  if (draw.top_count >= 0) report(logits, vocabulary, draw.top_count, drawn);
  if (has_nan_or_overflow(logits, vocabulary)) drawn.rank = kBrokenRank;
  return drawn;
}

}  // namespace TONNAGE_BUILD
