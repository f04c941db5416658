// Matrix products, from one row to thousands, with the norm before them and the bias, gate and residual after them.
#include "ops.h"
#include "tile.h"

namespace TONNAGE_BUILD {
namespace {

// A band of packed rows stays in L2 while the weights stream past it. This leaves room for them in a cache of 512 KiB
// or more.
constexpr int kBandBytes = 400 << 10;
// A band this high uses each weight often enough to hide its fetch; higher ones would shorten the runs of steps.
constexpr int kBandRows = 96;
// When the steps are cut into runs, a band's run is used for this many panels before the next run replaces it.
constexpr int kGroupPanels = 8;
// With one tile the product waits on memory, and prefetches this far down its own stream.
constexpr int kPrefetchBytes = 4096;

// The rows, normalized and laid out tile by tile.
void pack_row(const Linear& op, const Tiling& tiling, int row) {
  const Format format = op.weight.format;
  const int width = op.in.width, steps = op.weight.blocks() * kBlock, tile = row / tiling.height;
  const int first = tiling.first_row(tile), rows = tiling.rows_of(tile);
  std::byte* operands = op.shared + size_t(first) * steps * operand_bytes(format);
  const float* in = op.in[op.select ? op.select[row] : row];
  const float factor = op.norm.weight ? op.norm.factor(in, width) : 1;
  for (int step = 0; step < steps; step += kLanes) {
    Vec values = load_some(in + step, width - step);
    if (op.norm.weight) values = values * factor * load_some(op.norm.weight + step, width - step);
    put_operands(format, operands, rows, row - first, step, values);
  }
}

TONNAGE_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::silu) return x * sigmoid(x);
  return x * sigmoid(1.5957691216057308f * (x + 0.044715f * x * x * x));  // 2 sqrt(2 / pi)
}

int panel_outputs(const Linear& op) { return op.weight.gated ? kBlock / 2 : kBlock; }

void finish(const Linear& op, const float* sums, int panel, int first_row, int rows) {
  const int first = panel * panel_outputs(op), last = std::min(first + panel_outputs(op), op.out.width);
  for (int column = first; column < last; column += kLanes, sums += kLanes) {
    const int left = last - column;
    const Vec bias = op.bias ? load_some(op.bias + column, left) : Vec{};
    const Vec up_bias = op.bias && op.weight.gated ? load_some(op.bias + op.out.width + column, left) : Vec{};
    for (int row = 0; row < rows; ++row) {
      float* out = op.out[first_row + row] + column;
      Vec values = load(sums + row * kBlock) + bias;
      if (op.activation != Activation::none) values = activate(op.activation, values);
      if (op.weight.gated) values *= load(sums + row * kBlock + kBlock / 2) + up_bias;
      if (op.accumulate) values += load_some(out, left);
      store_some(out, values, left);
    }
  }
}

// How a product is cut: rows into bands, steps into runs, and panels into groups. An item of work is a band times a
// group.
struct Cuts {
  Tiling tiling;
  int bands, band_tiles, run_blocks, group_panels, groups;

  Cuts(const Packed& weight, int rows) : tiling(rows) {
    bands = ceil_div(tiling.tiles, kBandRows * 4 / operand_bytes(weight.format) / tiling.height);
    band_tiles = ceil_div(tiling.tiles, bands);
    const int band_block_bytes = band_tiles * tiling.height * kBlock * operand_bytes(weight.format);
    const int runs = ceil_div(weight.blocks(), kBandBytes / band_block_bytes);
    run_blocks = ceil_div(weight.blocks(), runs);
    group_panels = runs > 1 ? kGroupPanels : 1;
    groups = ceil_div(weight.panels(), group_panels);
  }
};

void multiply(const Linear& op, const Cuts& cuts, int item, float* scratch) {
  const Packed& weight = op.weight;
  const Tiling& tiling = cuts.tiling;
  const int first_tile = item / cuts.groups * cuts.band_tiles;
  const int tiles = std::min(cuts.band_tiles, tiling.tiles - first_tile);
  const int first_panel = item % cuts.groups * cuts.group_panels;
  const int last_panel = std::min(first_panel + cuts.group_panels, weight.panels());
  const auto run_at = [&](int panel, int block) { return weight.panel(panel) + block * block_bytes(weight.format); };

  for (int block = 0; block < weight.blocks(); block += cuts.run_blocks) {
    const int count = std::min(cuts.run_blocks, weight.blocks() - block);
    const bool last_run = block + count == weight.blocks();
    for (int panel = first_panel; panel < last_panel; ++panel) {
      const std::byte* ahead = tiles == 1 && cuts.group_panels == 1 ? run_at(panel, 0) + kPrefetchBytes
                               : panel + 1 < last_panel             ? run_at(panel + 1, block)
                               : last_run                           ? run_at(last_panel % weight.panels(), 0)
                                                                    : run_at(first_panel, block + count);
      for (int tile = 0; tile < tiles; ++tile) {
        const int first_row = tiling.first_row(first_tile + tile), rows = tiling.rows_of(first_tile + tile);
        const size_t operand = (size_t(first_row) * weight.blocks() + block * rows) * kBlock;
        const int place = cuts.group_panels > 1 ? (panel - first_panel) * tiles + tile : 0;
        float* sums = scratch + place * tiling.height * kBlock;
        for (int row = 0; last_run && row < rows; ++row) {
          for (int column = 0; column < panel_outputs(op); column += 16) {
            prefetch(op.out[first_row + row] + panel * panel_outputs(op) + column);
          }
        }
        tile_kernel(weight.format, rows)({.operands = op.shared + operand * operand_bytes(weight.format),
                                          .blocks = {run_at(panel, block)},
                                          .count = count,
                                          .sums = sums,
                                          .resume = block > 0,
                                          .ahead = {ahead},
                                          .share = tile,
                                          .shares = tiles});
        if (last_run) finish(op, sums, panel, first_row, rows);
      }
    }
  }
}

}  // namespace

size_t Linear::scratch_bytes() { return 2 * kBandRows * kGroupPanels * kBlock * sizeof(float); }

void Linear::operator()(Worker& worker) const {
  if (*rows == 0) return;
  const Cuts cuts(weight, *rows);
  worker.share(*rows, [&](int row) { pack_row(*this, cuts.tiling, row); });
  worker.share(cuts.bands * cuts.groups,
               [&](int item) { multiply(*this, cuts, item, reinterpret_cast<float*>(worker.scratch)); });
}

}  // namespace TONNAGE_BUILD
