#include "quantize.h"

namespace TONNAGE_BUILD {
namespace {

// Each round takes the nearest codes, and then the line through them that fits best. Later rounds gain under 1%.
constexpr int kRounds = 4;

Grid refit(const Grid& grid, std::span<const Vec> values) {
  Vec codes{}, squares{}, products{}, sum{};
  for (const Vec value : values) {
    const Vec code = grid.code(value);
    codes += code, squares += code * code, products += code * value, sum += value;
  }
  const float count = values.size();
  const Vec spread = count * squares - codes * codes, scale = (count * products - codes * sum) / spread;
  const auto sound = spread > 0 && scale > 0;
  return {sound ? scale : grid.scale, sound ? (codes - sum / scale) / count : grid.zero, grid.top};
}

Vec as_stored(Vec values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = decode<Format::fp16>(encode<Format::fp16>(values[lane]));
  return values;
}

}  // namespace

Grid fit_grid(Codes codes, bool zero_points, std::span<const Vec> values) {
  const float middle = middle_code(codes), top = 2 * middle - 1;
  Vec low{}, high{}, nan{};  // the scale carries a NaN, which no code can
  for (const Vec value : values) low = min(value, low), high = max(value, high), nan += 0 * value;
  // Without a zero point, the scale's sign puts the largest weight on the side that has one more code.
  Grid grid((high > -low ? high : low) / -middle, splat(middle), top);
  if (zero_points) {
    grid = {(high - low) / top, high > low ? low / (low - high) * top : Vec{}, top};
    for (int round = 0; round < kRounds; ++round) grid = refit(grid, values);
  }
  return {as_stored(grid.scale * kScaleGain + nan) / kScaleGain, as_stored(grid.zero), top};
}

}  // namespace TONNAGE_BUILD
