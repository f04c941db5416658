// Mamba-2's selective scan, in its chunked form. Within a chunk that starts from the state S, let g_i be the decay from
// its start through row i, and w_ij row j's step times the decay after row j through row i. Then
//   y_i = g_i c_i S + d x_i + sum over j <= i of w_ij (c_i . b_j) x_j
//   the next S = g_last S + sum over j of w_last,j b_j^T x_j
// So S is read twice and written once for a whole chunk. With a single row, this is the recurrent form.
#include "ops.h"
#include "small_gemm.h"

namespace TONNAGE_BUILD {
namespace {

// With a state_dim of 128, the sums over j then take a sixteenth as many products as the passes over S.
constexpr int kChunk = 16;

// What the heads of one group share, for one chunk.
struct Chunk {
  int first_row, rows, state_dim;
  float *b, *c;                // [row][state_dim]
  float dots[kChunk][kChunk];  // [i][j]: c_i . b_j, and zero for j > i
};

// One head's scalars, for one chunk.
struct Decays {
  float from_start[kChunk];      // g_i
  float to_end[kChunk];          // w_last,j
  float mixing[kChunk][kChunk];  // [i][j]: all that x_j is multiplied by in y_i
};

void read_chunk(const SelectiveScan& op, int group, Chunk& chunk) {
  const int size = chunk.state_dim;
  for (int i = 0; i < chunk.rows; ++i) {
    float* c = chunk.c + i * size;
    std::copy_n(op.b.at(chunk.first_row + i, group), size, chunk.b + i * size);
    std::copy_n(op.c.at(chunk.first_row + i, group), size, c);
    std::fill_n(chunk.dots[i], kChunk, 0.0f);
    for (int j = 0; j <= i; ++j) {
      const float* b = chunk.b + j * size;
      Vec sum{};
      for (int at = 0; at < size; at += kLanes) sum += load_some(c + at, size - at) * load_some(b + at, size - at);
      chunk.dots[i][j] = sum_of(sum);
    }
  }
}

// `place` is the head's among those of its group.
void read_decays(const SelectiveScan& op, const Chunk& chunk, int group, int place, Decays& decays) {
  const int head = group * op.dt.width + place;
  const float rate = std::exp(op.a_log[head]);
  float* weights = decays.to_end;  // w_ij, for the latest row i
  std::fill_n(weights, kChunk, 0.0f);
  for (int i = 0; i < chunk.rows; ++i) {
    const float logit = op.dt.at(chunk.first_row + i, group)[place] + op.dt_bias[head];
    const float step = std::clamp(softplus(logit), op.min_dt, op.max_dt), decay = flushed(std::exp(-rate * step));
    decays.from_start[i] = flushed(i > 0 ? decay * decays.from_start[i - 1] : decay);
    for (int j = 0; j < kChunk; ++j) weights[j] = j == i ? step : flushed(decay * weights[j]);
    for (int j = 0; j < kChunk; ++j) decays.mixing[i][j] = weights[j] * chunk.dots[i][j];
    decays.mixing[i][i] += op.d[head];
  }
}

// Takes one strip through a chunk. `x`, `z` and `out` are the chunk's rows and the strip's columns.
void advance_strip(const Chunk& chunk, const Decays& decays, float* strip, const float* next_strip, Rows x, Rows z,
                   Rows out) {
  const int rows = chunk.rows, size = chunk.state_dim;
  alignas(64) float inputs[kChunk][kBlock], recalled[kChunk][kBlock], mixed[kChunk][kBlock];
  for (int i = 0; i < rows; ++i) {
    UNROLL for (int at = 0; at < kBlock; at += kLanes) store(inputs[i] + at, load_some(x[i] + at, x.width - at));
  }
  SmallGemm{.out = recalled[0], .a = chunk.c, .b = strip, .a_row = size, .a_step = 1, .steps = size}.run(rows);
  SmallGemm{.out = mixed[0], .a = decays.mixing[0], .b = inputs[0], .a_row = kChunk, .a_step = 1, .steps = rows}
      .run(rows);

  for (int i = 0; i < rows; ++i) {
    UNROLL for (int at = 0; at < kBlock; at += kLanes) {
      const Vec y = decays.from_start[i] * load(recalled[i] + at) + load(mixed[i] + at);
      store_some(out[i] + at, y * activate(Activation::silu, load_some(z[i] + at, z.width - at)), out.width - at);
      store(inputs[i] + at, decays.to_end[i] * load(inputs[i] + at));
    }
  }
  SmallGemm{.out = strip,
            .a = chunk.b,
            .b = inputs[0],
            .a_row = 1,
            .a_step = size,
            .steps = rows,
            .keep = decays.from_start[rows - 1],
            .ahead = next_strip}
      .run(size);
}

// Takes the heads from `first_place` to `last_place` of one group through a sequence's rows.
void scan_heads(const SelectiveScan& op, int sequence, int group, int first_place, int last_place, float* scratch) {
  const Span& span = op.state.spans[sequence];
  const int size = op.b.width, head_dim = op.x.width / op.dt.width, end = span.first_row + span.rows;
  Chunk chunk;
  Decays decays;
  chunk.state_dim = size;
  chunk.b = scratch;
  chunk.c = scratch + kChunk * size;
  for (int row = span.first_row; row < end; row += kChunk) {
    const bool is_first = row == span.first_row;
    chunk.first_row = row;
    chunk.rows = std::min(kChunk, end - row);
    read_chunk(op, group, chunk);
    for (int place = first_place; place < last_place; ++place) {
      read_decays(op, chunk, group, place, decays);
      float* strip = op.state.block(sequence, group * op.dt.width + place);
      if (is_first && span.first_position == 0) std::fill_n(strip, size * round_up(head_dim, kBlock), 0.0f);
      for (int column = 0; column < head_dim; column += kBlock, strip += size * kBlock) {
        const int columns = std::min(kBlock, head_dim - column), offset = place * head_dim + column;
        const auto own = [&](const Rows& all) { return Rows{all.at(row, group) + offset, all.stride, columns}; };
        // Rows lie many pages apart, where the processor's prefetcher does not follow.
        const int shared_column = offset - first_place * head_dim;
        for (int later = row + kChunk; later < std::min(end, row + 2 * kChunk); ++later) {
          for (const Rows* each : {&op.x, &op.z, &op.out}) prefetch_floats(each->at(later, group) + offset, columns);
          if (shared_column >= size) continue;
          for (const Rows* each : {&op.b, &op.c}) prefetch_floats(each->at(later, group) + shared_column, kBlock);
        }
        // Only the first chunk finds the state in memory.
        const float* next_strip = is_first ? strip + size * kBlock : nullptr;
        advance_strip(chunk, decays, strip, next_strip, own(op.x), own(op.z), own(op.out));
      }
    }
  }
}

}  // namespace

size_t SelectiveScan::scratch_bytes() const { return 2 * kChunk * b.width * sizeof(float); }

void SelectiveScan::operator()(Worker& worker) const {
  const int sequences = *state.span_count, group_heads = dt.width;
  // A group's heads share its dot products, so it is cut only as far as gives each thread a few items.
  const int parts = std::min(group_heads, ceil_div(4 * worker.pool->size(), b.heads));
  // Sequences vary fastest, so that each thread's range has its share of the long ones.
  worker.parallel_for(b.heads * parts * sequences, [&](int item) {
    const int sequence = item % sequences, group = item / sequences / parts, part = item / sequences % parts;
    scan_heads(*this, sequence, group, group_heads * part / parts, group_heads * (part + 1) / parts,
               reinterpret_cast<float*>(worker.scratch));
  });
}

}  // namespace TONNAGE_BUILD
