// Matrix products, from one row to thousands, with the norm before them and the bias, gate and residual after them.
// A stack of experts is one grouped product: its rows are sorted by member, and the team shares all members' work.
#include "code_tile.h"
#include "ops.h"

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

// The bytes of one row's operands for one block.
int operand_size(const Packed& weight) {
  if (weight.codes == Codes::none) return kBlock * operand_bytes(weight.format);
  return with_codes(weight.codes, [](auto constant) { return int(sizeof(Operands<constant()>)); });
}

// The rows that one member of the stack multiplies: those at places `first` on, in the order sorted by member.
struct Batch {
  const Linear& op;
  int member, first, rows;

  Batch(const Linear& op, int member)
      : op(op),
        member(member),
        first(op.starts ? op.starts[member] : member * *op.rows),
        rows(op.starts ? op.starts[member + 1] - first : *op.rows) {}

  static Batch holding(const Linear& op, int place) {
    if (!op.starts) return {op, place / *op.rows};
    return {op, int(std::upper_bound(op.starts, op.starts + op.weight.members, place) - op.starts) - 1};
  }

  float* find(const Rows& in, int row) const {
    if (!op.order) return in.at(row, member);
    return in.at(op.order[first + row] / op.out.heads, op.order[first + row] % op.out.heads);
  }

  std::byte* operands(int row) const {
    return op.shared + size_t(first + row) * op.weight.blocks() * operand_size(op.weight);
  }
};

// A row, normalized and laid out for its tile.
void pack_row(const Linear& op, int place) {
  const Batch batch = Batch::holding(op, place);
  const Packed weight = op.weight.member(batch.member);
  const Tiling tiling(batch.rows);
  const int width = op.in.width, row = place - batch.first, tile = row / tiling.height;
  const int first = tiling.first_row(tile), rows = tiling.rows_of(tile);
  std::byte* operands = batch.operands(first);
  const float* in = op.select ? op.in[op.select[row]] : batch.find(op.in, row);
  const float factor = op.norm.weight ? op.norm.factor(in, width) : 1;
  const auto fetch = [&](const float* from, int step) {
    if (!weight.order) return load_some(from + step, width - step);
    Vec values{};
    for (int lane = 0; lane < std::min(kLanes, width - step); ++lane) values[lane] = from[weight.order[step + lane]];
    return values;
  };
  const auto input = [&](int step) {
    return op.norm.weight ? fetch(in, step) * factor * fetch(op.norm.weight, step) : fetch(in, step);
  };
  if (weight.codes == Codes::none) {
    for (int step = 0; step < weight.blocks() * kBlock; step += kLanes) {
      put_operands(weight.format, operands, rows, row - first, step, input(step));
    }
    return;
  }
  with_codes(weight.codes, [&](auto constant) {
    for (int block = 0; block < weight.blocks(); ++block) {
      Vec values[kBlock / kLanes];
      for (int v = 0; v < kBlock / kLanes; ++v) values[v] = input(block * kBlock + v * kLanes);
      put_code_operands(reinterpret_cast<Operands<constant()>*>(operands)[block * rows + row - first], values);
    }
  });
}

TONNAGE_INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::silu) return x * sigmoid(x);
  if (activation == Activation::sigmoid) return sigmoid(x);
  return x * sigmoid(1.5957691216057308f * (x + 0.044715f * x * x * x));  // 2 sqrt(2 / pi)
}

int panel_outputs(const Linear& op) { return op.weight.gated ? kBlock / 2 : kBlock; }

void finish(const Linear& op, const float* biases, const float* sums, int panel, std::span<float* const> outs) {
  const int first = panel * panel_outputs(op), last = std::min(first + panel_outputs(op), op.out.width);
  for (int column = first; column < last; column += kLanes, sums += kLanes) {
    const int left = last - column;
    const Vec bias = biases ? load_some(biases + column, left) : Vec{};
    const Vec up_bias = biases && op.weight.gated ? load_some(biases + op.out.width + column, left) : Vec{};
    for (size_t row = 0; row < outs.size(); ++row) {
      Vec values = load(sums + row * kBlock) + bias;
      if (op.activation != Activation::none) values = activate(op.activation, values);
      if (op.weight.gated) values *= load(sums + row * kBlock + kBlock / 2) + up_bias;
      if (op.cap) values = op.cap * tanh(values / op.cap);
      update_some(op.update, outs[row] + column, values, left);
    }
  }
}

// How a product is cut: rows into bands, steps into runs, and panels into groups. An item of work is a band times a
// group.
struct Cuts {
  Tiling tiling;
  int bands, band_tiles, run_blocks, group_panels, groups;

  Cuts(const Packed& weight, int rows) : tiling(rows) {
    const int band_rows = operand_size(weight) < kBlock * int(sizeof(float)) ? 2 * kBandRows : kBandRows;
    bands = ceil_div(tiling.tiles, band_rows / tiling.height);
    band_tiles = ceil_div(tiling.tiles, bands);
    const int runs = ceil_div(weight.blocks(), kBandBytes / (band_tiles * tiling.height * operand_size(weight)));
    run_blocks = ceil_div(weight.blocks(), runs);
    group_panels = runs > 1 ? kGroupPanels : 1;
    groups = ceil_div(weight.panels(), group_panels);
  }

  int items() const { return bands * groups; }
};

// One member's product, and where its items begin among those of the stack.
class Product {
 public:
  Product(const Batch& batch, int first_item)
      : op_(batch.op),
        batch_(batch),
        weight_(op_.weight.member(batch.member)),
        cuts_(weight_, batch.rows),
        first_item_(first_item) {}

  int member() const { return batch_.member; }
  int first_item() const { return first_item_; }
  int last_item() const { return first_item_ + cuts_.items(); }

  void multiply(int item, float* scratch) const {
    item -= first_item_;
    const int first_tile = item / cuts_.groups * cuts_.band_tiles;
    const int tiles = std::min(cuts_.band_tiles, cuts_.tiling.tiles - first_tile);
    const int first_panel = item % cuts_.groups * cuts_.group_panels;
    const int last_panel = std::min(first_panel + cuts_.group_panels, weight_.panels());

    for (int block = 0; block < weight_.blocks(); block += cuts_.run_blocks) {
      const int count = std::min(cuts_.run_blocks, weight_.blocks() - block);
      for (int panel = first_panel; panel < last_panel; ++panel) {
        const std::byte* ahead = tiles == 1 && cuts_.group_panels == 1 ? run_at(panel, 0) + kPrefetchBytes
                                 : panel + 1 < last_panel              ? run_at(panel + 1, block)
                                 : block + count == weight_.blocks()   ? run_at(last_panel % weight_.panels(), 0)
                                                                       : run_at(first_panel, block + count);
        for (int tile = 0; tile < tiles; ++tile) {
          const int place = cuts_.group_panels > 1 ? (panel - first_panel) * tiles + tile : 0;
          float* sums = scratch + place * cuts_.tiling.height * kBlock;
          multiply_tile(first_tile + tile, panel, block, count, sums, ahead, tile, tiles);
        }
      }
    }
  }

 private:
  const std::byte* run_at(int panel, int block) const { return weight_.panel(panel) + weight_.block_offset(block); }

  void multiply_tile(int tile, int panel, int block, int count, float* sums, const std::byte* ahead, int share,
                     int shares) const {
    const int first_row = cuts_.tiling.first_row(tile), rows = cuts_.tiling.rows_of(tile);
    const bool last_run = block + count == weight_.blocks();
    float* outs[kTileRows];
    for (int row = 0; last_run && row < rows; ++row) {
      outs[row] = batch_.find(op_.out, first_row + row);
      for (int i = 0; i < panel_outputs(op_); i += 16) prefetch(outs[row] + panel * panel_outputs(op_) + i);
    }
    const std::byte* operands = batch_.operands(first_row) + block * rows * operand_size(weight_);
    if (weight_.codes == Codes::none) {
      tile_kernel(weight_.format, rows)({operands, {run_at(panel, block)}, count, sums, block > 0, {ahead}, share, shares});
    } else {
      code_tile_kernel(weight_.codes, rows)(
          {operands, weight_, weight_.panel(panel), block, count, sums, block > 0, ahead, share, shares});
    }
    const float* biases = op_.bias ? op_.bias + size_t(batch_.member) * weight_.outputs : nullptr;
    if (last_run) finish(op_, biases, sums, panel, {outs, size_t(rows)});
  }

  const Linear& op_;
  const Batch batch_;
  const Packed weight_;
  const Cuts cuts_;
  const int first_item_;
};

}  // namespace

size_t Linear::scratch_bytes() { return 2 * kBandRows * kGroupPanels * kBlock * sizeof(float); }

void Linear::operator()(Worker& worker) const {
  if (*rows == 0) return;
  worker.share(*rows * out.heads, [&](int place) { pack_row(*this, place); });

  int items = 0;
  for (int member = 0; member < weight.members; ++member) {
    if (const Batch batch(*this, member); batch.rows > 0) items += Cuts(weight, batch.rows).items();
  }
  std::optional<Product> product;
  worker.share(items, [&](int item) {
    if (product && item < product->first_item()) product.reset();
    for (int member = product ? product->member() + 1 : 0; !product || item >= product->last_item(); ++member) {
      const int first_item = product ? product->last_item() : 0;
      if (const Batch batch(*this, member); batch.rows > 0) product.emplace(batch, first_item);
    }
    product->multiply(item, reinterpret_cast<float*>(worker.scratch));
  });
}

}  // namespace TONNAGE_BUILD
