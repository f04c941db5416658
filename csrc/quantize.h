// Chooses the scale and zero point of a group of weights, for kLanes groups side by side.
#pragma once

#include <span>

#include "packed.h"

namespace TONNAGE_BUILD {

constexpr int kMaxFittedSteps = 128;

// The values scale * (code - zero), for codes from 0 to `top`.
struct Grid {
  Vec scale, zero, inverse;
  float top;

  Grid(Vec scale, Vec zero, float top) : scale(scale), zero(zero), inverse(scale != 0 ? 1 / scale : Vec{}), top(top) {}
  Vec code(Vec value) const { return round(min(max(value * inverse + zero, Vec{}), splat(top))); }
};

Grid fit_grid(Codes codes, bool zero_points, std::span<const Vec> values);

}  // namespace TONNAGE_BUILD
