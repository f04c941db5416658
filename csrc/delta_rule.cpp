// The gated delta rule, in its chunked form. Within a chunk that starts from the state S, let g_i be the decay from its
// start through row i, and d_ij the decay after row j through row i. Then
//   u_i = beta_i (v_i - g_i k_i S - sum over j < i of d_ij (k_i . k_j) u_j)
//   out_i = g_i q_i S + sum over j <= i of d_ij (q_i . k_j) u_j
//   the next S = g_last S + sum over j of d_last,j k_j^T u_j
// So S is read twice and written once for a whole chunk, in two small GEMMs. With a single row, this is the recurrent
// form.
#include "ops.h"
#include "small_gemm.h"

namespace TONNAGE_BUILD {
namespace {

// The sums over j cost more with each row of a chunk, and the passes over S less.
constexpr int kChunk = 12;

// What the value heads of one key head share, for one chunk.
struct Keys {
  int rows, size;
  float* vectors;  // [k_0, q_0, k_1, q_1, ...][size], normalized
  float key_dots[kChunk][kChunk], query_dots[kChunk][kChunk];  // [i][j]: k_i . k_j and q_i . k_j, for j <= i

  float* key(int row) const { return vectors + 2 * row * size; }
  float* query(int row) const { return key(row) + size; }
};

// One value head's scalars, for one chunk.
struct Gates {
  float beta[kChunk], from_start[kChunk];
  float between[kChunk][kChunk];  // d_ij, for j <= i
};

void normalize(float* to, const float* from, int size, float eps, float scale) {
  const float factor = scale * Norm{nullptr, eps / size}.factor(from, size) / std::sqrt(float(size));
  for (int i = 0; i < size; i += kLanes) store_some(to + i, load_some(from + i, size - i) * factor, size - i);
}

void read_keys(const GatedDeltaRule& op, int first_row, int key_head, Keys& keys) {
  const int size = keys.size;
  for (int i = 0; i < keys.rows; ++i) {
    const float *key = keys.key(i), *query = keys.query(i);
    normalize(keys.key(i), op.keys.at(first_row + i, key_head), size, op.eps, 1);
    normalize(keys.query(i), op.queries.at(first_row + i, key_head), size, op.eps, 1 / std::sqrt(float(size)));
    for (int j = 0; j <= i; ++j) {
      const float* earlier = keys.key(j);
      Vec with_key[2] = {}, with_query[2] = {};  // two sums each, as a product waits for the one before
      int step = 0;
      for (; step + 2 * kLanes <= size; step += 2 * kLanes) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const int at = step + half * kLanes;
          with_key[half] += load(key + at) * load(earlier + at);
          with_query[half] += load(query + at) * load(earlier + at);
        }
      }
      float key_dot = sum_of(with_key[0] + with_key[1]), query_dot = sum_of(with_query[0] + with_query[1]);
      for (; step < size; ++step) {
        key_dot += key[step] * earlier[step];
        query_dot += query[step] * earlier[step];
      }
      keys.key_dots[i][j] = key_dot;
      keys.query_dots[i][j] = query_dot;
    }
  }
}

// `place` is the value head's among those of its key head.
void read_gates(const GatedDeltaRule& op, int first_row, int rows, int key_head, int place, Gates& gates) {
  const int head = key_head * op.b.width + place;
  const float rate = std::exp(op.a_log[head]);
  for (int i = 0; i < rows; ++i) {
    const float decay = std::exp(-rate * softplus(op.a.at(first_row + i, key_head)[place] + op.dt_bias[head]));
    gates.beta[i] = 1 / (1 + std::exp(-op.b.at(first_row + i, key_head)[place]));
    gates.from_start[i] = flushed(i > 0 ? decay * gates.from_start[i - 1] : decay);
    for (int j = 0; j < i; ++j) gates.between[i][j] = flushed(decay * gates.between[i - 1][j]);
    gates.between[i][i] = 1;
  }
}

// Takes one strip through a chunk. `values` and `out` are the chunk's rows and the strip's columns.
void advance_strip(const Keys& keys, const Gates& gates, float* strip, const float* next_strip, Rows values, Rows out) {
  const int rows = keys.rows, columns = out.width;
  alignas(64) float recalled[2 * kChunk][kBlock], updates[kChunk][kBlock];  // k_i S and q_i S in turn; u_i
  SmallGemm{.out = recalled[0], .a = keys.vectors, .b = strip, .a_row = keys.size, .a_step = 1, .steps = keys.size}
      .run(2 * rows);

  for (int i = 0; i < rows; ++i) {
    Vec by_key[kStripVectors], by_query[kStripVectors];
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      by_key[v] = gates.from_start[i] * load(recalled[2 * i] + v * kLanes);
      by_query[v] = gates.from_start[i] * load(recalled[2 * i + 1] + v * kLanes);
    }
    for (int j = 0; j < i; ++j) {
      const float decay = gates.between[i][j];
      const float key_weight = decay * keys.key_dots[i][j], query_weight = decay * keys.query_dots[i][j];
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        by_key[v] += key_weight * load(updates[j] + v * kLanes);
        by_query[v] += query_weight * load(updates[j] + v * kLanes);
      }
    }
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const int column = v * kLanes;
      const Vec update = gates.beta[i] * (load_some(values[i] + column, columns - column) - by_key[v]);
      store(updates[i] + column, update);
      store_some(out[i] + column, by_query[v] + keys.query_dots[i][i] * update, columns - column);
    }
  }

  for (int j = 0; j < rows - 1; ++j) {
    for (float& update : updates[j]) update *= gates.between[rows - 1][j];
  }
  SmallGemm{.out = strip,
            .a = keys.vectors,
            .b = updates[0],
            .a_row = 1,
            .a_step = 2 * keys.size,
            .steps = rows,
            .keep = gates.from_start[rows - 1],
            .ahead = next_strip}
      .run(keys.size);
}

// Takes the value heads from `first_place` to `last_place` of one key head through a sequence's rows.
void advance_heads(const GatedDeltaRule& op, int sequence, int key_head, int first_place, int last_place,
                   float* scratch) {
  const Span& span = op.state.spans[sequence];
  const int size = op.keys.width, group = op.b.width, value_size = op.out.width / group;
  const int end = span.first_row + span.rows, strips = ceil_div(value_size, kBlock);
  const auto state_of = [&](int place) { return op.state.block(sequence, key_head * group + place); };
  for (int place = first_place; span.first_position == 0 && place < last_place; ++place) {
    std::fill_n(state_of(place), strips * size * kBlock, 0.0f);
  }

  Keys keys;
  Gates gates;
  keys.size = size;
  keys.vectors = scratch;
  for (int row = span.first_row; row < end; row += kChunk) {
    keys.rows = std::min(kChunk, end - row);
    read_keys(op, row, key_head, keys);
    for (int place = first_place; place < last_place; ++place) {
      read_gates(op, row, keys.rows, key_head, place, gates);
      float* strip = state_of(place);
      for (int column = 0; column < value_size; column += kBlock, strip += size * kBlock) {
        const int columns = std::min(kBlock, value_size - column), offset = place * value_size + column;
        // Rows lie many pages apart, where the processor's prefetcher does not follow.
        for (int later = row + kChunk; later < std::min(end, row + 2 * kChunk); ++later) {
          prefetch_floats(op.values.at(later, key_head) + offset, columns);
          prefetch_floats(op.out.at(later, key_head) + offset, columns);
          if (place == first_place && column < size) {
            prefetch_floats(op.queries.at(later, key_head) + column, kBlock);
            prefetch_floats(op.keys.at(later, key_head) + column, kBlock);
          }
        }
        // Only the first chunk finds the state in memory.
        const bool in_cache = row > span.first_row;
        advance_strip(keys, gates, strip, in_cache ? nullptr : strip + size * kBlock,
                      {op.values.at(row, key_head) + offset, op.values.stride, columns},
                      {op.out.at(row, key_head) + offset, op.out.stride, columns});
      }
    }
  }
}

}  // namespace

size_t GatedDeltaRule::scratch_bytes() const { return 2 * kChunk * keys.width * sizeof(float); }

void GatedDeltaRule::operator()(Worker& worker) const {
  const int sequences = *state.span_count, group = b.width;
  // A key head's value heads share its dot products, unless that would leave too few items for the threads.
  const int parts = keys.heads >= 4 * worker.pool->size() ? 1 : group;
  // Sequences vary fastest, so that each thread's range has its share of the long ones.
  worker.parallel_for(keys.heads * parts * sequences, [&](int item) {
    const int sequence = item % sequences, key_head = item / sequences / parts, part = item / sequences % parts;
    advance_heads(*this, sequence, key_head, group * part / parts, group * (part + 1) / parts,
                  reinterpret_cast<float*>(worker.scratch));
  });
}

}  // namespace TONNAGE_BUILD
