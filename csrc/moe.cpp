// Choosing each row's experts, and summing what they return.
#include <numeric>

#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

constexpr float kLeftOut = -1e30f;  // finite, since minus infinity marks those that are taken

// Takes the highest value out of the running, and returns its index. Even among NaNs, no index comes twice.
int take_best(float* values, int count) {
  int best = 0;
  for (int i = 1; i < count; ++i) best = values[i] > values[best] || values[best] == -kInfinity ? i : best;
  values[best] = -kInfinity;
  return best;
}

void score(const MoeRoute& op, const float* logits, float* scores) {
  const int experts = op.logits.width;
  const float row_max = *std::max_element(logits, logits + experts);
  Vec total{};
  for (int i = 0; i < experts; i += kLanes) {
    const Vec values = load_some(logits + i, experts - i, -kInfinity);
    store(scores + i, op.sigmoid ? sigmoid(values) : exp2((values - row_max) * kLog2E));
    total += load(scores + i);
  }
  for (int i = 0; i < experts && !op.sigmoid; i += kLanes) store(scores + i, load(scores + i) / sum_of(total));
}

// The experts of a group that is left out rank below all others, even those that a bias has taken below zero.
void keep_best_groups(const MoeRoute& op, float* ranks, float* spare) {
  const int size = op.logits.width / op.groups;
  float* group_ranks = spare + size;
  for (int group = 0; group < op.groups; ++group) {
    std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, spare, spare + op.group_best,
                           std::greater<>());
    group_ranks[group] = std::accumulate(spare, spare + op.group_best, 0.0f);
  }
  for (int kept = 0; kept < op.top_groups; ++kept) take_best(group_ranks, op.groups);
  for (int group = 0; group < op.groups; ++group) {
    if (group_ranks[group] != -kInfinity) std::fill_n(ranks + group * size, size, kLeftOut);
  }
}

void choose(const MoeRoute& op, int row, float* scratch) {
  const int experts = op.logits.width, top_k = op.weights.width;
  float *scores = scratch, *ranks = scores + round_up(experts, kLanes);
  score(op, op.logits[row], scores);
  for (int i = 0; i < experts; ++i) ranks[i] = scores[i] + (op.bias ? op.bias[i] : 0);
  if (op.top_groups < op.groups) keep_best_groups(op, ranks, ranks + experts);

  float* weights = op.weights[row];
  for (int i = 0; i < top_k; ++i) weights[i] = scores[op.chosen[row * top_k + i] = take_best(ranks, experts)];
  const float total = op.normalize ? std::accumulate(weights, weights + top_k, 1e-20f) : 1;
  for (int i = 0; i < top_k; ++i) weights[i] *= op.scale / total;
  for (int i = 0; op.scales && i < top_k; ++i) weights[i] *= op.scales[op.chosen[row * top_k + i]];
}

void sort_by_expert(const MoeRoute& op) {
  const int experts = op.logits.width, choices = *op.rows * op.weights.width;
  std::fill_n(op.starts, experts + 1, 0);
  for (int i = 0; i < choices; ++i) ++op.starts[op.chosen[i]];
  std::partial_sum(op.starts, op.starts + experts + 1, op.starts);
  for (int i = choices - 1; i >= 0; --i) op.order[--op.starts[op.chosen[i]]] = i;
}

}  // namespace

size_t MoeRoute::scratch_bytes() const { return 4 * size_t(round_up(logits.width, kLanes)) * sizeof(float); }

void MoeRoute::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) { choose(*this, row, reinterpret_cast<float*>(worker.scratch)); });
  worker.parallel_for(1, [&](int) { sort_by_expert(*this); });
}

void MoeCombine::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) {
    for (int i = 0; i < out.width; i += kLanes) {
      Vec sum{};
      for (int choice = 0; choice < expert_out.heads; ++choice) {
        sum += weights[row][choice] * load_some(expert_out.at(row, choice) + i, out.width - i);
      }
      update_some(update, out[row] + i, sum, out.width - i);
    }
  });
}

}  // namespace TONNAGE_BUILD
