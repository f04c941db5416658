// Flash attention over pages, for prefill and decode alike. With too few sequences to occupy the pool, each one's
// pages are split between threads, and the parts are merged by their log-sum-exp.
#include "ops.h"
#include "tile.h"

namespace TONNAGE_BUILD {
namespace {

// The query rows (tokens times the heads that share a key) that pass over the pages together. At this many, reading a
// page costs a few percent of using it.
constexpr int kQueryBlockRows = 96;
// Pages between two softmax updates: a tile's scores for them (1 KiB a row) stay in L1, and the pages in L2.
constexpr int kRunPages = 8;
// A split part shorter than this costs more to merge than it saves.
constexpr int kSplitPages = 2;
// Stands for the maximum of no scores; being finite, it can be subtracted from itself.
constexpr float kNoScore = -1e30f;

int query_heads(const Attend& op) { return op.queries.width / op.cache.head_dim; }
int group_size(const Attend& op) { return query_heads(op) / op.cache.heads; }
int block_tokens(const Attend& op) { return std::max(1, kQueryBlockRows / group_size(op)); }

// The first and the last position that a row sees. `span_end` is the position after its span's last.
int first_visible(const Attend& op, int position) { return op.window ? position - op.window + 1 : 0; }
int last_visible(const Attend& op, int row, int position, int span_end) {
  if (op.last_visible) return op.last_visible[row];
  if (op.causal) return position;
  return op.window && op.window < span_end - position ? position + op.window - 1 : span_end - 1;
}

// Some tokens of one sequence, for one key-value head, over pages first_page to last_page - 1.
struct Item {
  const PageRange* range;
  int head, first_row, tokens, first_position, first_page, last_page;
  int span_end;  // the position after the span's last
};

// Pages that are in memory, as offsets from the cache's start.
struct Run {
  int count = 0;
  int first_positions[kRunPages];
  ptrdiff_t offsets[kRunPages] = {};

  // Takes pages from `page` on, and moves it past them.
  Run(const Cache& cache, const Item& item, int& page) {
    for (; page < item.last_page && count < kRunPages; ++page) {
      const int slot = cache.slots[item.range->offset + page - item.range->first_page];
      if (slot < 0) continue;
      first_positions[count] = page * kBlock;
      offsets[count++] = slot * cache.page_stride;
    }
    if (count > 0) std::fill(offsets + count, offsets + kRunPages, offsets[count - 1]);
  }
};

// A block of keys, whose columns are tokens, as a block of values, whose steps are.
template <Format F>
void transpose(const std::byte* keys, std::byte* values) {
  const Bits<F>* __restrict from = reinterpret_cast<const Bits<F>*>(keys);
  Bits<F>* __restrict to = reinterpret_cast<Bits<F>*>(values);
  for (int token = 0; token < kBlock; token += 2) {
    _Pragma("GCC unroll 32") for (int i = 0; i < kBlock; ++i) {
      to[place<F>(token, i)] = from[place<F>(i, token)];
      to[place<F>(token + 1, i)] = from[place<F>(i, token + 1)];
    }
  }
}

// One thread's state while a query block passes over the pages.
class QueryBlock {
 public:
  QueryBlock(const Attend& op, BumpAllocator& scratch)
      : op_(op),
        cache_(op.cache),
        group_(group_size(op)),
        steps_(cache_.blocks() * kBlock),
        value_steps_(round_up(cache_.value_dim(), kBlock)) {
    const size_t rows = block_tokens(op) * group_;
    queries_ = scratch.take<std::byte>(rows * steps_ * sizeof(float));
    sums_ = scratch.take<float>(rows * value_steps_);
    row_sum_ = scratch.take<Vec>(rows);
    row_max_ = scratch.take<float>(rows);
    result_ = scratch.take<float>(steps_);
    scores_ = scratch.take<float>(kRunPages * kMaxTileRows * kBlock);
    rounded_ = scratch.take<std::byte>(kRunPages * kMaxTileRows * kBlock * 2);
    const size_t transposed_bytes = cache_.latent ? value_steps_ * kBlock * value_bytes(cache_.format) : 0;
    transposed_ = scratch.take<std::byte>(kRunPages * transposed_bytes);
    for (int page = 0; page < kRunPages; ++page) transposed_offsets_[page] = page * transposed_bytes;
  }

  // Calls emit(row, query head, output, log-sum-exp) for each of the item's rows.
  template <class Emit>
  void attend(const Item& item, Emit emit) {
    const Tiling tiling(item.tokens * group_, tile_rows(cache_.format));
    begin(item, tiling);
    const std::byte* head = cache_.data + item.head * cache_.head_bytes();
    int page = item.first_page;
    const Run first(cache_, item, page);
    for (Run run = first; run.count > 0;) {
      const Run next(cache_, item, page);
      // After these pages come the next ones, or most likely the next head's first.
      const Blocks ahead = next.count ? Blocks{head, next.offsets} : Blocks{head + cache_.head_bytes(), first.offsets};
      if (cache_.latent) transpose_latents(head, run);
      for (int tile = 0; tile < tiling.tiles; ++tile) update(item, tiling, tile, head, run, ahead);
      run = next;
    }
    for (int row = 0; row < tiling.rows; ++row) {
      const int tile = tiling.tile_of(row), first_row = tiling.first_row(tile), rows = tiling.rows_of(tile);
      const float total = sum_of(row_sum_[row]), factor = total > 0 ? widening_scale(cache_.format) / total : 0;
      for (int step = 0; step < value_steps_; step += kLanes) {
        store(result_ + step, load(sum_at(first_row, rows, row - first_row, step)) * factor);
      }
      emit(item.first_row + row / group_, item.head * group_ + row % group_, result_,
           (row_max_[row] + std::log2(total)) / kLog2E);
    }
  }

 private:
  std::byte* queries_of(int first_row) const { return queries_ + first_row * steps_ * operand_bytes(cache_.format); }

  float* sum_at(int first_row, int rows, int row, unsigned step) const {
    return sums_ + first_row * value_steps_ + (step / kBlock * rows + row) * kBlock + step % kBlock;
  }

  void begin(const Item& item, const Tiling& tiling) {
    const int size = cache_.head_dim;
    const float scale = op_.scale * kLog2E * widening_scale(cache_.format);
    for (int row = 0; row < tiling.rows; ++row) {
      const int tile = tiling.tile_of(row), first_row = tiling.first_row(tile);
      const float* query = op_.queries[item.first_row + row / group_] + (item.head * group_ + row % group_) * size;
      for (int step = 0; step < steps_; step += kLanes) {
        put_operands(cache_.format, queries_of(first_row), tiling.rows_of(tile), row - first_row, step,
                     load_some(query + step, size - step) * scale);
      }
      row_sum_[row] = Vec{};
      row_max_[row] = kNoScore;
    }
    std::fill_n(sums_, tiling.rows * value_steps_, 0.0f);
  }

  void transpose_latents(const std::byte* head, const Run& run) {
    with_format(cache_.format, [&](auto constant) {
      constexpr int kBytes = block_bytes(constant());
      for (int page = 0; page < run.count; ++page) {
        for (int offset = 0; offset < value_steps_ / kBlock * kBytes; offset += kBytes) {
          transpose<constant()>(head + run.offsets[page] + offset, transposed_ + transposed_offsets_[page] + offset);
        }
      }
    });
  }

  int last_seen(const Item& item, int position) const {
    return last_visible(op_, item.first_row + position - item.first_position, position, item.span_end);
  }

  // One tile of rows over one run of pages.
  void update(const Item& item, const Tiling& tiling, int tile, const std::byte* head, const Run& run, Blocks ahead) {
    const int first_row = tiling.first_row(tile), rows = tiling.rows_of(tile);
    const int earliest = item.first_position + first_row / group_;
    const int latest = item.first_position + (first_row + rows - 1) / group_;
    int first = 0, last = run.count;
    while (last > first && run.first_positions[last - 1] > last_seen(item, latest)) --last;
    while (first < last && run.first_positions[first] + kBlock <= first_visible(op_, earliest)) ++first;
    if (first == last) return;

    const auto kernel = [&](const Tile& work) { multiply_floats(work, cache_.format, rows); };
    for (int page = first; page < last; ++page) {
      const std::byte* keys = head + run.offsets[page];
      float* scores = scores_ + (page - first) * rows * kBlock;
      kernel({queries_of(first_row), {keys}, cache_.blocks(), scores, false, {keys + cache_.values_offset()}, tile,
              tiling.tiles});
      if (cache_.format == Format::int8) scale_columns(scores, rows, keys + cache_.scales_offset());
      for (int i = 0; op_.cap && i < rows * kBlock; i += kLanes) {
        store(scores + i, op_.cap * kLog2E * tanh(load(scores + i) / (op_.cap * kLog2E)));
      }
      const int start = run.first_positions[page];
      if (op_.distance_bias.data) add_distance_bias(scores, item, first_row, rows, start);
      if (start + kBlock - 1 <= last_seen(item, earliest) && start >= first_visible(op_, latest)) continue;
      for (int row = 0; row < rows; ++row) {
        const int position = item.first_position + (first_row + row) / group_;
        mask(scores + row * kBlock, first_visible(op_, position) - start, last_seen(item, position) - start);
      }
    }

    std::byte* weights = operand_bytes(cache_.format) == 2 ? rounded_ : reinterpret_cast<std::byte*>(scores_);
    online_softmax(weights, first_row, rows, last - first);
    for (int page = first; page < last && cache_.format == Format::int8; ++page) {
      scale_columns(scores_ + (page - first) * rows * kBlock, rows,
                    head + run.offsets[page] + cache_.scales_offset() + (cache_.latent ? 0 : kBlock * sizeof(float)));
    }
    const Blocks values =
        cache_.latent ? Blocks{transposed_, transposed_offsets_} : Blocks{head + cache_.values_offset(), run.offsets};
    for (int block = 0; block < value_steps_ / kBlock; ++block) {
      const int offset = block * block_bytes(cache_.format);
      kernel({weights, {values.base + offset, values.offsets + first}, last - first,
              sum_at(first_row, rows, 0, block * kBlock), true, {ahead.base + offset, ahead.offsets + first}, tile,
              tiling.tiles});
    }
  }

  static void scale_columns(float* scores, int rows, const std::byte* scales) {
    for (int i = 0; i < rows * kBlock; i += kLanes) {
      store(scores + i, load(scores + i) * load(scales + i % kBlock * sizeof(float)));
    }
  }

  // For the scores of the page that begins at position `start`.
  [[gnu::noinline]] void add_distance_bias(float* scores, const Item& item, int first_row, int rows, int start) const {
    const int last = op_.distance_bias.width - 1;
    for (int row = first_row; row < first_row + rows; ++row, scores += kBlock) {
      const float* bias = op_.distance_bias[item.head * group_ + row % group_];
      const int first = last / 2 + start - (item.first_position + row / group_);
      for (int token = 0; token < kBlock; token += kLanes) {
        const int at = first + token;
        if (at >= 0 && at + kLanes - 1 <= last) {
          store(scores + token, load(scores + token) + load(bias + at) * kLog2E);
        } else if (at + kLanes - 1 <= 0 || at >= last) {
          store(scores + token, load(scores + token) + splat(bias[at >= last ? last : 0] * kLog2E));
        } else {
          for (int i = 0; i < kLanes; ++i) scores[token + i] += bias[std::clamp(at + i, 0, last)] * kLog2E;
        }
      }
    }
  }

  // Keeps the scores of a page's tokens `first` to `last`.
  static void mask(float* scores, int first, int last) {
    for (int token = 0; token < kBlock; ++token) {
      scores[token] = token >= first && token <= last ? scores[token] : -kInfinity;
    }
  }

  // Turns scores into weights relative to each row's running maximum, and rescales what the row has summed so far.
  void online_softmax(std::byte* weights, int first_row, int rows, int pages) {
    const Format format = cache_.format;
    const float* const scores = scores_;
    float* const row_max = row_max_ + first_row;
    float alpha[round_up(kMaxTileRows, kLanes)] = {};
    for (int row = 0; row < rows; ++row) {
      Vec maximum = splat(row_max[row]);
      for (int page = 0; page < pages; ++page) {
        const float* line = scores + (page * rows + row) * kBlock;
        Vec highest = load(line);
        for (int token = kLanes; token < kBlock; token += kLanes) highest = max(load(line + token), highest);
        maximum = max(highest, maximum);
      }
      alpha[row] = row_max[row];
      row_max[row] = max_of(maximum);
      alpha[row] -= row_max[row];
    }
    for (int row = 0; row < rows; row += kLanes) store(alpha + row, exp2(load(alpha + row)));

    for (int row = 0; row < rows; ++row) {
      const Vec maximum = splat(row_max[row]);
      Vec total = row_sum_[first_row + row] * alpha[row];
      for (int page = 0; page < pages; ++page) {
        for (int token = 0; token < kBlock; token += kLanes) {
          const Vec weight = exp2(load(scores + (page * rows + row) * kBlock + token) - maximum);
          total += weight;
          put_operands(format, weights, rows, row, page * kBlock + token, weight);
        }
      }
      row_sum_[first_row + row] = total;
      for (int step = 0; step < value_steps_ && alpha[row] != 1; step += kLanes) {
        float* sum = sum_at(first_row, rows, row, step);
        store(sum, load(sum) * alpha[row]);
      }
    }
  }

  const Attend& op_;
  const Cache& cache_;
  const int group_, steps_, value_steps_;
  std::byte *queries_, *rounded_, *transposed_;
  ptrdiff_t transposed_offsets_[kRunPages];
  float *sums_, *row_max_, *result_, *scores_;
  Vec* row_sum_;
};

// Numbers the items of a step: by sequence, then by head, then by query block.
class Items {
 public:
  explicit Items(const Attend& op) : op_(op), block_tokens_(block_tokens(op)) {
    for (int sequence = 0; sequence < *op.cache.span_count; ++sequence) {
      count += items_of(sequence);
      rows = std::max(rows, op.cache.spans[sequence].first_row + op.cache.spans[sequence].rows);
      max_pages = std::max(max_pages, op.cache.ranges[sequence].pages);
    }
  }

  Item find(int index, int part, int parts) {
    if (index < passed_) sequence_ = passed_ = 0;
    while (index >= passed_ + items_of(sequence_)) passed_ += items_of(sequence_++);
    const Span& span = op_.cache.spans[sequence_];
    const PageRange& range = op_.cache.ranges[sequence_];
    const int query_blocks = ceil_div(span.rows, block_tokens_);
    // Later query blocks see more pages; taking them first leaves the short ones to even out the end.
    const int skipped = (query_blocks - 1 - (index - passed_) % query_blocks) * block_tokens_;
    const int position = span.first_position + skipped, tokens = std::min(block_tokens_, span.rows - skipped);
    const int first = std::max(range.first_page, first_visible(op_, position) / kBlock);
    const int span_end = span.first_position + span.rows, last_row = span.first_row + skipped + tokens - 1;
    const int end = last_visible(op_, last_row, position + tokens - 1, span_end) + 1;
    const int pages = std::max(0, std::min(range.first_page + range.pages, ceil_div(end, kBlock)) - first);
    return {&range, (index - passed_) / query_blocks, span.first_row + skipped, tokens, position,
            first + pages * part / parts, first + pages * (part + 1) / parts, span_end};
  }

  int count = 0, rows = 0, max_pages = 0;

 private:
  int items_of(int sequence) const { return op_.cache.heads * ceil_div(op_.cache.spans[sequence].rows, block_tokens_); }

  const Attend& op_;
  const int block_tokens_;
  int sequence_ = 0, passed_ = 0;
};

// Writes attention over some keys to a head's output, or merges it with the attention over others that is there.
void store_or_merge(const Attend& op, int row, int head, const float* part, float part_lse, bool merge) {
  const int size = op.cache.value_dim();
  float* out = op.out[row] + head * size;
  float& lse = op.lse[row][head];
  if (!merge && op.sinks) {
    std::fill_n(out, size, 0.0f);
    lse = op.sinks[head];
    merge = true;
  }
  if (!merge || lse == -kInfinity) {
    std::copy_n(part, size, out);
    lse = part_lse;
    return;
  }
  const float maximum = std::max(lse, part_lse);
  const float old_weight = std::exp(lse - maximum), new_weight = std::exp(part_lse - maximum);
  const float total = old_weight + new_weight, old_share = old_weight / total, new_share = new_weight / total;
  for (int i = 0; i < size; ++i) out[i] = out[i] * old_share + part[i] * new_share;
  lse = maximum + std::log(total);
}

}  // namespace

size_t Attend::scratch_bytes() const {
  BumpAllocator allocator;
  QueryBlock{*this, allocator};
  return allocator.used;
}

void Attend::operator()(Worker& worker) const {
  BumpAllocator allocator{worker.scratch};
  QueryBlock query_block(*this, allocator);
  Items items(*this);
  if (items.count == 0) return;

  const int heads = query_heads(*this), size = cache.value_dim(), threads = worker.pool->size();
  const size_t part_floats = size_t(items.rows) * heads * (size + 1);
  const int wanted = items.count % threads && items.count < 8 * threads ? ceil_div(4 * threads, items.count) + 1 : 1;
  const int parts = std::min({wanted, items.max_pages / kSplitPages, int(shared.size() / 4 / part_floats)});
  if (parts <= 1) {
    return worker.parallel_for(items.count, [&](int index) {
      query_block.attend(items.find(index, 0, 1), [&](int row, int head, const float* result, float lse) {
        store_or_merge(*this, row, head, result, lse, merge);
      });
    });
  }

  const auto partial = [&](int part, int row, int head) {
    return reinterpret_cast<float*>(shared.data()) + part * part_floats + (row * heads + head) * (size + 1);
  };
  worker.parallel_for(parts * items.count, [&](int index) {
    const int part = index / items.count;
    query_block.attend(items.find(index % items.count, part, parts),
                       [&](int row, int head, const float* result, float sum) {
                         *std::copy_n(result, size, partial(part, row, head)) = sum;
                       });
  });
  worker.parallel_for(items.rows * heads, [&](int index) {
    for (int part = 0; part < parts; ++part) {
      const float* result = partial(part, index / heads, index % heads);
      store_or_merge(*this, index / heads, index % heads, result, result[size], merge || part > 0);
    }
  });
}

}  // namespace TONNAGE_BUILD
