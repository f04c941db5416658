// The norms and residuals that no product can take along.
#include "ops.h"

namespace TONNAGE_BUILD {

void Blend::operator()(Worker& worker) const {
  worker.share(*rows, [&](int row) {
    for (int head = 0; head < out.heads; ++head) {
      const float* from = in.at(row, head);
      float* to = out.at(row, head);
      const float factor = scale * (norm.weight ? norm.factor(from, in.width) : 1);
      for (int i = 0, left = in.width; left > 0; i += kLanes, left -= kLanes) {
        Vec values = load_some(from + i, left) * factor;
        if (norm.weight) values *= load_some(norm.weight + i, left);
        store_some(to + i, keep ? values + keep * load_some(to + i, left) : values, left);
      }
    }
  });
}

}  // namespace TONNAGE_BUILD
