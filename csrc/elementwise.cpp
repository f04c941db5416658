// The norms, residuals and gates that no GEMM can fuse.
#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

float mean_of(const float* row, int width) {
  Vec total{};
  for (int i = 0; i < width; i += kLanes) total += load_some(row + i, width - i);
  return sum_of(total) / width;
}

}  // namespace

void NormAdd::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) {
    for (int head = 0; head < out.heads; ++head) {
      const float* from = in.at(row, head);
      float* to = out.at(row, head);
      const float mean = bias ? mean_of(from, in.width) : 0;
      const float factor = scale * (norm.weight ? norm.factor(from, in.width, mean) : 1);
      for (int i = 0, left = in.width; left > 0; i += kLanes, left -= kLanes) {
        Vec values = (load_some(from + i, left) - mean) * factor;
        if (norm.weight) values *= load_some(norm.weight + head * weight_stride + i, left);
        if (bias) values += scale * load_some(bias + i, left);
        store_some(to + i, keep ? values + keep * load_some(to + i, left) : values, left);
      }
    }
  });
}

void ActAndMul::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) {
    const float *gates = in[row], *ups = gates + out.width;
    for (int i = 0, left = out.width; left > 0; i += kLanes, left -= kLanes) {
      const Vec values = activate(activation, load_some(gates + i, left));
      store_some(out[row] + i, in.width > out.width ? values * load_some(ups + i, left) : values, left);
    }
  });
}

void ApplyGate::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) {
    for (int head = 0; head < out.heads; ++head) {
      const float* logits = gates.at(row, head);
      const Vec shared_gate = activate(activation, splat(logits[0]));
      for (int first = 0; first < out.width; first += run) {
        float* values = out.at(row, head) + first;
        const float factor = norm.weight ? norm.factor(values, run) : 1;
        for (int i = 0, left = run; left > 0; i += kLanes, left -= kLanes) {
          Vec scale = gates.width == 1 ? shared_gate : activate(activation, load_some(logits + first + i, left));
          if (norm.weight) scale *= factor * load_some(norm.weight + i, left);
          update_some(Update::multiply, values + i, scale, left);
        }
      }
    }
  });
}

}  // namespace TONNAGE_BUILD
