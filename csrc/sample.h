// Picks one token from a row of logits. The fields mean what they do in tonnage/kernels/interface.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace TONNAGE_BUILD {

struct SampleRequest {
  int target, top_count;
  float uniform, temperature;
  int top_k;
  float top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty;
  std::span<const int32_t> history;
  size_t prompt_tokens;
  std::span<const int32_t> mask, bias_tokens;  // an empty mask allows every token
  std::span<const float> bias_values;
};

constexpr int kBrokenRank = -1;

struct SampleResult {
  int token = 0;
  float logprob = 0;
  int rank = 0;  // kBrokenRank if a logit is NaN or +infinity
  std::vector<int> top_tokens;
  std::vector<float> top_logprobs;
};

size_t sample_scratch_bytes(int vocabulary);
SampleResult sample(const float* logits, int vocabulary, const SampleRequest& request, std::byte* scratch);

}  // namespace TONNAGE_BUILD
