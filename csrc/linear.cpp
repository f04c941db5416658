// GEMMs, from one row to thousands, with the norm before them and the bias, gate and residual after them.
// A layer's experts are one grouped GEMM: its rows are sorted by expert, and the threads share all experts' work.
#include "amx_tile.h"
#include "ggml_tile.h"
#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

// A band of packed rows stays in L2 while the weights stream past it, and leaves them more than half of it. Processors
// with AVX-512 have 1 MiB or more, and others may have 512 KiB.
constexpr int kBandBytes = (kLanes == 16 ? 400 : 200) << 10;
// A band this high uses each weight often enough to hide its fetch; higher ones would shorten the runs of steps.
constexpr int kBandRows = 8 * kTileRows;
// A run of weights that several tiles pass over stays in L2 too, beside the next one.
constexpr int kRunBytes = (kLanes == 16 ? 160 : 64) << 10;
// If a whole band does not fit, a band's run is used for this many panels before the next run replaces it.
constexpr int kGroupPanels = 8;
// A GEMM that reads one stream waits on memory, and prefetches this far down it, or on Intel sparsely. Others prefetch
// their next run.
constexpr int kPrefetchBytes = 8192;

// The bytes of one row's operands for one block.
int operand_size(const Packed& weight) {
  if (weight.codes == Codes::none) return kBlock * operand_bytes(weight.format);
  return with_codes(weight.codes, [](auto constant) { return int(sizeof(Operands<constant()>)); });
}

Tiling tiling_of(const Packed& weight, int rows) {
  return {rows, weight.codes == Codes::none ? tile_rows(weight.format) : uses_amx(weight, rows) ? kAmxRows : kTileRows};
}

// The rows that one expert of a grouped GEMM multiplies: those at places `first` on, in the order sorted by expert.
struct ExpertRows {
  const Linear& op;
  int expert, first, rows;

  ExpertRows(const Linear& op, int expert)
      : op(op),
        expert(expert),
        first(op.starts ? op.starts[expert] : expert * *op.rows),
        rows(op.starts ? op.starts[expert + 1] - first : *op.rows) {}

  static ExpertRows holding(const Linear& op, int place) {
    if (!op.starts) return {op, place / *op.rows};
    return {op, int(std::upper_bound(op.starts, op.starts + op.weight.experts, place) - op.starts) - 1};
  }

  float* find(const Rows& in, int row) const {
    if (!op.order) return in.at(row, expert);
    return in.at(op.order[first + row] / op.out.heads, op.order[first + row] % op.out.heads);
  }

  std::byte* operands(int row) const {
    return op.shared + size_t(first + row) * op.weight.blocks() * operand_size(op.weight);
  }
};

// kLanes values from `step` on, in the matrix's order of steps if it has one, and zeros past `width`.
__attribute__((noinline)) Vec gather(const float* from, const int32_t* order, int step, int width) {
  float values[kLanes] = {};
  for (int i = step; i < std::min(step + kLanes, width); ++i) values[i - step] = from[order ? order[i] : i];
  return load(values);
}

// A row, normalized and laid out for its tile.
void pack_row(const Linear& op, int place) {
  const ExpertRows batch = ExpertRows::holding(op, place);
  const Packed weight = op.weight.expert(batch.expert);
  const Tiling tiling = tiling_of(weight, batch.rows);
  const int width = op.in.width, row = place - batch.first, tile = tiling.tile_of(row);
  const int first = tiling.first_row(tile), rows = tiling.rows_of(tile);
  std::byte* operands = batch.operands(first);
  const float* in = op.select ? op.in[op.select[row]] : batch.find(op.in, row);
  const float factor = op.norm.weight ? op.norm.factor(in, width) : 1;
  const int blocks = weight.blocks(), plain_blocks = weight.order ? 0 : width / kBlock;
  const auto read = [=, scale = op.norm.weight, order = weight.order](int block, BlockValues& values) {
    const auto fetch = [=](const float* from, int step) {
      return block < plain_blocks ? load(from + step) : gather(from, order, step, width);
    };
    UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
      const int step = block * kBlock + v * kLanes;
      values[v] = scale ? fetch(in, step) * factor * fetch(scale, step) : fetch(in, step);
    }
  };

  if (weight.codes == Codes::none) {
    for (int block = 0; block < blocks; ++block) {
      BlockValues values;
      read(block, values);
      UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
        put_operands(weight.format, operands, rows, row - first, block * kBlock + v * kLanes, values[v]);
      }
    }
    return;
  }
  with_codes(weight.codes, [&](auto constant) {
    auto* const own = reinterpret_cast<Operands<constant()>*>(operands) + (row - first);
    const int span = span_blocks(weight);
    for (int block = 0; block < blocks; block += span) {
      BlockValues values[2];
      read(block, values[0]);
      if (span > 1 && block + 1 < blocks) {
        read(block + 1, values[1]);
        put_code_operands(own + block * rows, rows, values, 2);
      } else {
        put_code_operands(own + block * rows, rows, values, 1);
      }
    }
    if constexpr (kHasAmx) {
      if (uses_amx(weight, batch.rows)) {
        split_operands(weight.codes, reinterpret_cast<std::byte*>(own), blocks, rows * sizeof *own);
      }
    }
  });
}

int panel_outputs(const Linear& op) { return op.weight.gated ? kBlock / 2 : kBlock; }

// What follows a GEMM's sums.
struct Epilogue {
  Activation activation;
  Update update;
  bool gated;
  float cap;

  bool operator==(const Epilogue&) const = default;
};

// The limits come first in `min` and `max`, so that a NaN passes.
TONNAGE_INLINE Vec clamped_swiglu(Vec gate, Vec up, float alpha, float limit) {
  gate = min(splat(limit), gate);
  return gate * sigmoid(alpha * gate) * (max(splat(-limit), min(splat(limit), up)) + 1.0f);
}

// `first` is the panel's first output, and `count` the number that it has.
TONNAGE_INLINE void finish_as(Epilogue epilogue, const Linear& op, const float* biases, const float* sums, int first,
                              int count, std::span<float* const> outs) {
  for (float* out : outs) {
    for (int i = 0; i < count; i += kLanes) {
      const auto biased = [&](int place, int output) {
        return biases ? load(sums + place) + load_some(biases + output, count - i) : load(sums + place);
      };
      const auto up = [&] { return biased(i + kBlock / 2, op.out.width + first + i); };
      Vec values = biased(i, first + i);
      if (epilogue.activation == Activation::clamped_swiglu) {
        values = clamped_swiglu(values, up(), op.alpha, op.limit);
      } else {
        values = activate(epilogue.activation, values);
        if (epilogue.gated) values *= up();
      }
      if (epilogue.cap) values = epilogue.cap * tanh(values / epilogue.cap);
      update_some(epilogue.update, out + first + i, values, count - i);
    }
    sums += kBlock;
  }
}

// The epilogues of a decoder's layers are compiled apart, without branches.
void finish(const Linear& op, const float* biases, const float* sums, int panel, std::span<float* const> outs) {
  constexpr Epilogue kSet{Activation::none, Update::set, false, 0}, kAdd{Activation::none, Update::add, false, 0};
  constexpr Epilogue kGate{Activation::silu, Update::set, true, 0};
  const Epilogue epilogue{op.activation, op.update, op.weight.gated, op.cap};
  const int first = panel * panel_outputs(op), count = std::min(panel_outputs(op), op.out.width - first);
  const bool plain = count == panel_outputs(op) && !biases;
  if (plain && epilogue == kSet) finish_as(kSet, op, nullptr, sums, first, kBlock, outs);
  else if (plain && epilogue == kAdd) finish_as(kAdd, op, nullptr, sums, first, kBlock, outs);
  else if (plain && epilogue == kGate) finish_as(kGate, op, nullptr, sums, first, kBlock / 2, outs);
  else finish_as(epilogue, op, biases, sums, first, count, outs);
}

// How a GEMM is cut: rows into bands, steps into runs, and panels into groups. An item of work is a band times a
// group.
struct Cuts {
  Tiling tiling;
  int bands, band_tiles, run_blocks, group_panels, groups;
  bool one_stream;  // each panel is read once, from its start to its end, and prefetched in that order
  bool on_amx;      // and has codes
  bool unpacks;     // a few blocks at a time, before the tiles pass over them

  Cuts(const Packed& weight, int rows)
      : tiling(tiling_of(weight, rows)),
        on_amx(uses_amx(weight, rows)),
        unpacks(on_amx || (is_ggml(weight.codes) && rows > 1)) {
    const int band_rows = operand_size(weight) < kBlock * int(sizeof(float)) ? 2 * kBandRows : kBandRows;
    bands = ceil_div(tiling.tiles, band_rows / tiling.height);
    band_tiles = ceil_div(tiling.tiles, bands);
    const int band_blocks = kBandBytes / (band_tiles * tiling.height * operand_size(weight));
    const bool one_read = kStreams == 1 && tiling.tiles == 1 && !unpacks &&
                          (weight.codes != Codes::none || tile_vectors(rows) * kLanes == kBlock);
    const int runs =
        ceil_div(weight.blocks(), one_read ? band_blocks : std::min(band_blocks, kRunBytes / weight.block_size()));
    const int unit = unpacks || is_ggml(weight.codes) ? kUnpackedBlocks : span_blocks(weight);
    run_blocks = round_up(ceil_div(weight.blocks(), runs), unit);
    group_panels = band_blocks < weight.blocks() ? kGroupPanels : 1;
    groups = ceil_div(weight.panels(), group_panels);
    one_stream = one_read && runs == 1;
  }

  int items() const { return bands * groups; }
};

// The first expert from `expert` on that has rows, or else the number of experts.
int next_expert(const Linear& op, int expert) {
  while (expert < op.weight.experts && ExpertRows(op, expert).rows == 0) ++expert;
  return expert;
}

// One expert's GEMM, and where its items begin among those of the grouped GEMM.
class Gemm {
 public:
  Gemm(const ExpertRows& batch, int first_item)
      : op_(batch.op),
        batch_(batch),
        weight_(op_.weight.expert(batch.expert)),
        cuts_(weight_, batch.rows),
        first_item_(first_item) {}

  int following_expert() const { return following_; }
  int first_item() const { return first_item_; }
  int last_item() const { return first_item_ + cuts_.items(); }

  // `is_last`: this thread has no item of its own after this one.
  void multiply(int item, bool is_last, float* scratch) const {
    item -= first_item_;
    const int first_tile = item / cuts_.groups * cuts_.band_tiles;
    const int tiles = std::min(cuts_.band_tiles, cuts_.tiling.tiles - first_tile);
    const int first_panel = item % cuts_.groups * cuts_.group_panels;
    const int last_panel = std::min(first_panel + cuts_.group_panels, panels_);
    const std::byte* after_item = is_last                    ? nullptr
                                  : last_panel < panels_     ? panel_at(last_panel)
                                  : item + 1 < cuts_.items() ? panel_at(0)
                                                             : op_.weight.expert(following_).data;

    for (int block = 0; block < blocks_; block += cuts_.run_blocks) {
      const int end = std::min(block + cuts_.run_blocks, blocks_);
      const size_t start = run_offset(block), stop = end < blocks_ ? run_offset(end) : panel_bytes_;
      const std::byte* after_run = end < blocks_ ? panel_at(first_panel) + stop : after_item;
      for (int panel = first_panel; panel < last_panel; ++panel) {
        const std::byte* own = panel_at(panel) + start;
        const std::byte* ahead = sparse_prefetch_         ? own
                                 : cuts_.one_stream       ? own + kPrefetchBytes
                                 : panel + 1 < last_panel ? own + panel_bytes_
                                 : after_run              ? after_run
                                                          : own;
        float* sums = scratch + (end - block < blocks_ ? panel - first_panel : 0) * tiles * tile_floats_;
        multiply_run({first_tile, tiles, panel, block, end, sums, ahead, int(stop - start)});
      }
    }
  }

  // Starts fetching what this thread will multiply first, while the rows are being packed.
  void warm_up(int thread, int threads) const {
    if (cuts_.bands == 1) prefetch(panel_at(cuts_.groups * thread / threads * cuts_.group_panels), kPrefetchBytes);
  }

 private:
  // A band's tiles, times the blocks `first` to `end` - 1 of a panel.
  struct Run {
    int first_tile, tiles, panel, first, end;
    float* sums;
    const std::byte* ahead;
    int ahead_bytes;
  };

  const std::byte* panel_at(int panel) const { return weight_.data + panel * panel_bytes_; }
  size_t run_offset(int block) const { return block ? weight_.block_offset(block) : 0; }

  void multiply_run(const Run& run) const {
    const int stride = cuts_.unpacks ? kUnpackedBlocks : run.end - run.first;
    const int shares = cuts_.unpacks ? ceil_div(run.end - run.first, stride) * run.tiles : run.tiles;
    for (int block = run.first, share = 0; block < run.end; block += stride) {
      const int count = std::min(stride, run.end - block);
      const std::byte* blocks = panel_at(run.panel) + weight_.block_offset(block);
      UnpackedBlock unpacked[kUnpackedBlocks];
      if (cuts_.unpacks) {
        unpack(run.panel, block, count, unpacked);
        blocks = reinterpret_cast<const std::byte*>(unpacked);
      }
      for (int tile = 0; tile < run.tiles; ++tile, ++share) {
        float* sums = run.sums + (count < blocks_ ? tile : 0) * tile_floats_;
        multiply_tile(run.first_tile + tile, run.panel, block,
                      {nullptr, {blocks}, count, sums, block > 0, {run.ahead}, share, shares, run.ahead_bytes,
                       sparse_prefetch_});
      }
    }
  }

  void unpack(int panel, int block, int count, UnpackedBlock* to) const {
    if constexpr (kHasAmx) {
      if (cuts_.on_amx) return unpack_to_bytes(weight_, panel_at(panel), block, count, to);
    }
    unpack_ggml(weight_, panel_at(panel) + weight_.block_offset(block), count, to);
  }

  void multiply_tile(int index, int panel, int block, Tile tile) const {
    const int first_row = cuts_.tiling.first_row(index), rows = cuts_.tiling.rows_of(index);
    const bool last_run = block + tile.count == blocks_;
    float* outs[kMaxTileRows];
    for (int row = 0; last_run && row < rows; ++row) {
      outs[row] = batch_.find(op_.out, first_row + row);
      for (int i = 0; i < panel_outputs(op_); i += 16) prefetch_to_write(outs[row] + panel * panel_outputs(op_) + i);
    }
    tile.operands = operands_ + (size_t(first_row) * blocks_ + block * rows) * operand_size_;
    run_kernel(tile, rows, block);
    const float* biases = weight_.of_expert(op_.bias, batch_.expert, weight_.outputs);
    if (last_run) finish(op_, biases, tile.sums, panel, {outs, size_t(rows)});
  }

  void run_kernel(const Tile& tile, int rows, int block) const {
    if constexpr (kHasAmx) {
      if (cuts_.on_amx) return multiply_bytes_on_amx(tile, weight_, rows);
    }
    if (weight_.codes == Codes::none) multiply_floats(tile, weight_.format, rows);
    else code_tile_kernel(weight_, rows)(tile, weight_, block);
  }

  const Linear& op_;
  const ExpertRows batch_;
  const Packed weight_;
  const Cuts cuts_;
  const int first_item_, following_ = next_expert(op_, batch_.expert + 1);
  const int blocks_ = weight_.blocks(), panels_ = weight_.panels(), operand_size_ = operand_size(weight_);
  const int tile_floats_ = cuts_.tiling.height * kBlock;
  const bool sparse_prefetch_ = cuts_.one_stream && is_intel();
  const size_t panel_bytes_ = weight_.panel_bytes();
  const std::byte* const operands_ = batch_.operands(0);
};

}  // namespace

size_t Linear::scratch_bytes() { return 2 * kBandRows * kGroupPanels * kBlock * sizeof(float); }

void Linear::operator()(Worker& worker) const {
  const int places = starts ? starts[weight.experts] : *rows * out.heads;
  if (*rows == 0 || places == 0) return;
  // Each thread packs a lone row for itself, behind its sums: that is quicker than a phase and another core's cache.
  // It may then write its outputs while others still read the row, so the two must lie apart.
  constexpr size_t kSumsBytes = kGroupPanels * kBlock * sizeof(float);
  const bool apart = in.data + in.width <= out.data || out.data + out.width <= in.data;
  const bool alone = places == 1 && !starts && !select && apart &&
                     kSumsBytes + size_t(weight.blocks()) * operand_size(weight) <= scratch_bytes();
  Linear op = *this;
  if (alone) op.shared = worker.scratch + kSumsBytes;

  const ExpertRows first(op, next_expert(op, 0));
  std::optional<Gemm> gemm(std::in_place, first, 0);
  int items = gemm->last_item();
  for (int expert = gemm->following_expert(); expert < weight.experts; expert = next_expert(op, expert + 1)) {
    items += Cuts(weight, ExpertRows(op, expert).rows).items();
  }
  if (weight.experts == 1) gemm->warm_up(worker.index, worker.pool->size());
  if (alone) pack_row(op, 0);
  else worker.parallel_for(places, [&](int place) { pack_row(op, place); });

  const int own_end = int64_t(items) * (worker.index + 1) / worker.pool->size();
  worker.parallel_for(items, [&](int item) {
    if (item < gemm->first_item()) gemm.emplace(first, 0);
    while (item >= gemm->last_item()) gemm.emplace(ExpertRows(op, gemm->following_expert()), gemm->last_item());
    gemm->multiply(item, item + 1 == own_end || item + 1 == items, reinterpret_cast<float*>(worker.scratch));
  });
}

}  // namespace TONNAGE_BUILD
