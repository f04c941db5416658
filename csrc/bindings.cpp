// The Python module. Every entry point checks the types, shapes and sizes of the buffers that it is handed; the caller
// keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>

#include "ops.h"
#include "quantize.h"
#include "sample.h"
#include "weights.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace TONNAGE_BUILD {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Bytes = Array<uint8_t>;
using Ints = Array<const int32_t>;
using Floats = Array<const float>;
using Matrix = nb::ndarray<float, nb::device::cpu>;  // [row, value] or [row, head, value]
template <class T>
using Table = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

std::span<std::byte> as_bytes(const Bytes& array) { return {reinterpret_cast<std::byte*>(array.data()), array.size()}; }

template <class T>
std::span<const T> as_span(const std::optional<Array<const T>>& array) {
  return array ? std::span<const T>(array->data(), array->size()) : std::span<const T>();
}

Rows as_rows(const Matrix& matrix) {
  const size_t last = matrix.ndim() - 1;
  require(last == 1 || last == 2, "an activation buffer has the wrong shape");
  require(matrix.shape(last) == 1 || matrix.stride(last) == 1, "the values of an activation row must be adjacent");
  if (last == 1) return {matrix.data(), matrix.stride(0), int(matrix.shape(1))};
  return {matrix.data(), matrix.stride(0), int(matrix.shape(2)), int(matrix.shape(1)), matrix.stride(1)};
}

Rows as_rows(const Matrix& matrix, size_t rows, int width, int heads = 1) {
  const Rows result = as_rows(matrix);
  require(matrix.shape(0) >= rows && result.width == width && result.heads == heads,
          "an activation buffer has the wrong shape");
  return result;
}

const float* optional_vector(const std::optional<Floats>& array, int size) {
  require(!array || int(array->size()) == size, "a norm or bias has the wrong size");
  return as_span(array).data();
}

void make_packed(Packed* self, Bytes data, Format format, int outputs, int inputs, bool gated, int experts, Codes codes,
                 GgmlType ggml_type, int group, bool zero_points, std::optional<Ints> order) {
  require(value_bytes(format) > 1, "weights must be 16-bit or 32-bit floats");
  const bool fp4 = codes == Codes::fp4;  // whose headers hold the scales of two groups
  require(fp4 ? (group == 16 || group == 32) && !zero_points && !order : group > 0 && group % kBlock == 0,
          "the codes cannot have such groups");
  const int group_blocks = (fp4 ? 2 * group : group) / kBlock;
  require(is_ggml(codes) == (ggml_type != GgmlType::none), "only GGUF's codes have such a type");
  with_ggml_type(ggml_type, [&](auto type) {
    const bool whole = group_blocks == type.kBlocks && inputs % group == 0;
    const bool has_kernel = codes == Codes::ggml || type.kHasNibbles;
    require(!is_ggml(codes) || (whole && has_kernel && !order), "the matrix does not suit its GGUF type");
  });
  new (self) Packed{as_bytes(data).data(), format, outputs, inputs, gated, experts, codes, ggml_type, group_blocks,
                    zero_points, as_span(order).data()};
  require(data.size() == size_t(experts) * self->panels() * self->panel_bytes(), "a packed matrix has the wrong size");
  require(!order || order->size() == size_t(experts) * inputs, "a column order has the wrong size");
}

// The same matrix, as the first slot of a cache from which a grouped GEMM takes its experts.
Packed in_slots(Packed first, Ints slots, size_t slot_bytes) {
  require(first.experts == 1 && slot_bytes >= first.panels() * first.panel_bytes() && slot_bytes % 64 == 0,
          "the slots have the wrong size");
  first.experts = slots.size();
  first.slots = slots.data();
  first.slot_bytes = slot_bytes;
  return first;
}

void make_cache(Cache* self, Table<uint8_t> pages, Format format, int heads, int head_dim, int latent, Ints span_count,
                Ints spans, Ints ranges, Ints slots) {
  new (self) Cache{reinterpret_cast<std::byte*>(pages.data()), pages.stride(0), format, heads, head_dim, latent,
                   span_count.data(), reinterpret_cast<const Span*>(spans.data()),
                   reinterpret_cast<const PageRange*>(ranges.data()), slots.data()};
  require(pages.stride(1) == 1 && pages.shape(1) == heads * self->head_bytes(), "a page has the wrong size");
  require(spans.ndim() == 2 && spans.shape(1) == 3 && ranges.size() == spans.size(),
          "a page table has the wrong shape");
}

void make_state(State* self, Table<uint8_t> pages, int first_block, ptrdiff_t block_bytes, Ints span_count, Ints spans,
                Ints slots) {
  require(block_bytes > 0 && slots.ndim() == 2 && slots.shape(0) * 3 == spans.size(),
          "a state's page table has the wrong shape");
  new (self) State{reinterpret_cast<std::byte*>(pages.data()), pages.stride(0), block_bytes,
                   int(pages.shape(1) / block_bytes), first_block, int(slots.shape(1)), span_count.data(),
                   reinterpret_cast<const Span*>(spans.data()), slots.data()};
}

void require_room(const State& state, int blocks, int block_values) {
  require(state.block_bytes >= block_values * ptrdiff_t(sizeof(float)) &&
              state.sequence_pages * state.page_blocks >= state.first_block + blocks,
          "the state's pages have the wrong size");
}

// A recorded program: operations that the pool runs in order, with no Python between them.
struct Program {
  ThreadPool& pool;
  std::span<std::byte> shared;
  std::vector<Operation> ops = {};

  void require_scratch(size_t bytes) const {
    require(bytes <= pool.scratch_bytes(), "the threads' scratch is too small");
  }

  void linear(Ints rows, Matrix out, Matrix in, std::optional<Ints> select, std::optional<Ints> order,
              std::optional<Ints> starts, std::optional<Floats> norm, float eps, const Packed& weight,
              std::optional<Floats> bias, Activation activation, float alpha, float limit, float cap, Update update) {
    const size_t max_rows = out.shape(0);
    const int choices = order ? as_rows(out).heads : weight.experts;
    require_scratch(Linear::scratch_bytes());
    require(shared.size() >= max_rows * choices * weight.blocks() * kBlock * sizeof(float),
            "the shared scratch is too small");
    require(weight.gated || activation != Activation::clamped_swiglu, "a clamped SwiGLU takes a gated matrix");
    require(!select || (select->size() >= max_rows && weight.experts == 1), "too few rows can be selected");
    require(order ? order->size() >= max_rows * choices && starts && int(starts->size()) > weight.experts : !starts,
            "the routes have the wrong size");
    ops.push_back(Linear{rows.data(),
                         as_rows(out, 0, weight.gated ? weight.outputs / 2 : weight.outputs, choices),
                         as_rows(in, select ? 0 : max_rows, weight.inputs, in.ndim() == 2 ? 1 : choices),
                         as_span(select).data(),
                         as_span(order).data(),
                         as_span(starts).data(),
                         {optional_vector(norm, weight.inputs), eps},
                         weight,
                         optional_vector(bias, (weight.slots ? 1 : weight.experts) * weight.outputs),
                         activation,
                         alpha,
                         limit,
                         cap,
                         update,
                         shared.data()});
  }

  void norm_add(Ints rows, Matrix out, Matrix in, std::optional<Floats> norm, float eps, std::optional<Floats> bias,
                float scale, float keep) {
    const Rows to = as_rows(out);
    const bool by_head = norm && norm->ndim() == 2;
    ops.push_back(NormAdd{rows.data(),
                          to,
                          as_rows(in, out.shape(0), to.width, to.heads),
                          {optional_vector(norm, by_head ? to.heads * to.width : to.width), eps},
                          by_head ? to.width : 0,
                          optional_vector(bias, to.width),
                          scale,
                          keep});
  }

  void act_and_mul(Ints rows, Matrix out, Matrix in, Activation activation) {
    const Rows to = as_rows(out, 0, as_rows(out).width);
    const int width = as_rows(in).width == to.width ? to.width : 2 * to.width;
    ops.push_back(ActAndMul{rows.data(), to, as_rows(in, out.shape(0), width), activation});
  }

  void moe_route(Ints rows, Matrix weights, Array<int32_t> order, Array<int32_t> starts, Matrix logits,
                 std::optional<Floats> bias, std::optional<Floats> scales, bool sigmoid, bool normalize, float scale,
                 int groups, int top_groups, int group_best) {
    const int experts = logits.shape(1);
    const MoeRoute op{rows.data(),
                      as_rows(weights),
                      as_rows(logits, weights.shape(0), experts),
                      order.data(),
                      starts.data(),
                      reinterpret_cast<int32_t*>(shared.data()),
                      optional_vector(bias, experts),
                      optional_vector(scales, experts),
                      sigmoid,
                      normalize,
                      scale,
                      groups,
                      top_groups,
                      group_best};
    require(order.size() >= weights.size() && int(starts.size()) > experts, "the routes have the wrong size");
    require(op.weights.width <= experts && groups > 0 && experts % groups == 0 && group_best <= experts / groups,
            "the experts do not divide into these groups and choices");
    require(shared.size() >= weights.size() * sizeof(int32_t), "the shared scratch is too small");
    require_scratch(op.scratch_bytes());
    ops.push_back(op);
  }

  void moe_combine(Ints rows, Matrix out, Matrix expert_out, Matrix weights, Update update) {
    const Rows to = as_rows(out), shares = as_rows(weights, out.shape(0), weights.shape(1));
    ops.push_back(
        MoeCombine{rows.data(), to, as_rows(expert_out, out.shape(0), to.width, shares.width), shares, update});
  }

  void linear_attention(Matrix out, Matrix qkv, std::vector<float> decays, const State& state) {
    const int heads = decays.size(), size = as_rows(out).width;
    require_room(state, heads, size * round_up(size, kBlock));
    ops.push_back(LinearAttention{as_rows(out, 0, size, heads), as_rows(qkv, out.shape(0), 3 * size, heads),
                                  std::move(decays), state});
  }

  void causal_conv(Matrix x, Floats weights, std::optional<Floats> bias, Activation activation, const State& state) {
    const Rows groups = as_rows(x);
    require(weights.ndim() == 2 && int(weights.shape(1)) == groups.heads * groups.width,
            "a convolution's weights have the wrong shape");
    const int taps = weights.shape(0);
    require_room(state, groups.heads, (taps - 1) * groups.width);
    ops.push_back(CausalConv{groups, weights.data(), optional_vector(bias, weights.shape(1)), taps, activation, state});
  }

  void gated_delta_rule(Matrix out, Matrix q, Matrix k, Matrix v, Matrix b, Matrix a, Floats a_log, Floats dt_bias,
                        float eps, const State& state) {
    const Rows to = as_rows(out);
    const int rows = out.shape(0), key_dim = as_rows(k).width, group = as_rows(b).width, heads = to.heads * group;
    require(to.width % group == 0, "the heads have the wrong shape");
    require_room(state, heads, key_dim * round_up(to.width / group, kBlock));
    const GatedDeltaRule op{to,
                            as_rows(q, rows, key_dim, to.heads),
                            as_rows(k, rows, key_dim, to.heads),
                            as_rows(v, rows, to.width, to.heads),
                            as_rows(b, rows, group, to.heads),
                            as_rows(a, rows, group, to.heads),
                            optional_vector(a_log, heads),
                            optional_vector(dt_bias, heads),
                            eps,
                            state};
    require_scratch(op.scratch_bytes());
    ops.push_back(op);
  }

  void selective_scan(Matrix out, Matrix x, Matrix z, Matrix b, Matrix c, Matrix dt, Floats a_log, Floats dt_bias,
                      Floats d, float min_dt, float max_dt, const State& state) {
    const Rows to = as_rows(out);
    const int rows = out.shape(0), state_dim = as_rows(b).width, group_heads = as_rows(dt).width;
    const int heads = to.heads * group_heads;
    require(to.width % group_heads == 0, "the heads have the wrong shape");
    require_room(state, heads, state_dim * round_up(to.width / group_heads, kBlock));
    const SelectiveScan op{to,
                           as_rows(x, rows, to.width, to.heads),
                           as_rows(z, rows, to.width, to.heads),
                           as_rows(b, rows, state_dim, to.heads),
                           as_rows(c, rows, state_dim, to.heads),
                           as_rows(dt, rows, group_heads, to.heads),
                           optional_vector(a_log, heads),
                           optional_vector(dt_bias, heads),
                           optional_vector(d, heads),
                           min_dt,
                           max_dt,
                           state};
    require_scratch(op.scratch_bytes());
    ops.push_back(op);
  }

  void apply_gate(Ints rows, Matrix out, Matrix gates, Activation activation, std::optional<Floats> norm, float eps) {
    const Rows to = as_rows(out);
    const int run = norm ? norm->size() : to.width, gate_width = as_rows(gates).width == 1 ? 1 : to.width;
    require(run > 0 && to.width % run == 0, "a norm or bias has the wrong size");
    ops.push_back(ApplyGate{rows.data(), to, as_rows(gates, out.shape(0), gate_width, to.heads), activation,
                            {as_span(norm).data(), eps}, run});
  }

  void embed(Ints rows, Matrix out, Ints tokens, const Packed& table, int first_token, Update update) {
    ops.push_back(
        Embed{rows.data(), as_rows(out, tokens.size(), table.inputs), tokens.data(), table, first_token, update});
  }

  void rope_cos_sin(Ints rows, Matrix out, Ints positions, Ints lengths, std::vector<float> frequencies,
                    std::vector<float> long_frequencies, std::vector<int> axes, int short_tokens, float amplitude) {
    const Rows table = as_rows(out, lengths.size(), 2 * frequencies.size());
    require(axes.empty() || axes.size() == frequencies.size(), "each pair needs an axis");
    axes.resize(frequencies.size());
    for (int& axis : axes) {
      require(axis >= 0 && (axis + 1) * lengths.size() <= positions.size(), "the positions lack an axis");
      axis *= lengths.size();
    }
    require(lengths.size() == positions.shape(positions.ndim() - 1) &&
                (long_frequencies.empty() || long_frequencies.size() == frequencies.size()),
            "the lengths or the long frequencies have the wrong size");
    ops.push_back(RopeCosSin{rows.data(), table, positions.data(), lengths.data(), std::move(frequencies),
                             std::move(long_frequencies), std::move(axes), short_tokens, amplitude});
  }

  void rope_and_cache(Matrix queries, std::optional<Matrix> keys, std::optional<Matrix> values,
                      std::optional<Matrix> cos_sin, bool interleaved, const Cache& cache) {
    const int rows = queries.shape(0), width = cache.heads * cache.head_dim;
    const Rows table = cos_sin ? as_rows(*cos_sin, rows, cos_sin->shape(1)) : Rows{nullptr, 0, 0};
    require(queries.shape(1) % width == 0 && table.width <= cache.head_dim - cache.latent &&
                values.has_value() == (keys && !cache.latent),
            "the heads have the wrong shape");
    const Rows new_keys = keys ? as_rows(*keys, rows, width) : Rows{nullptr, 0, 0};
    ops.push_back(RopeAndCache{as_rows(queries), new_keys, values ? as_rows(*values, rows, width) : new_keys, table,
                               interleaved, cache});
  }

  void attend(Matrix out, Matrix lse, Matrix queries, const Cache& cache, float scale, float cap, int window,
              std::optional<Floats> sinks, std::optional<Matrix> distance_bias, bool merge, bool causal,
              std::optional<Ints> last_visible) {
    const int rows = queries.shape(0), width = queries.shape(1), heads = width / cache.head_dim;
    require(width % (cache.heads * cache.head_dim) == 0, "the heads have the wrong shape");
    const Rows bias = distance_bias ? as_rows(*distance_bias) : Rows{};
    require(!distance_bias || (int(distance_bias->shape(0)) == heads && bias.width % 2),
            "a bias by distance has the wrong shape");
    require(!last_visible || int(last_visible->size()) >= rows, "too few rows have a last visible position");
    const Attend op{as_rows(out, rows, heads * cache.value_dim()),
                    as_rows(lse, rows, heads),
                    as_rows(queries),
                    cache,
                    scale,
                    cap,
                    window,
                    optional_vector(sinks, heads),
                    bias,
                    merge,
                    causal,
                    as_span(last_visible).data(),
                    shared};
    require_scratch(op.scratch_bytes());
    ops.push_back(op);
  }

  void run(size_t first, size_t last) {
    require(first <= last && last <= ops.size(), "no such operations were recorded");
    pool.run(std::span(ops).subspan(first, last - first));
  }
};

void pack_rows(ThreadPool& pool, const Packed& to, int first_output, Bytes from, Format format) {
  const size_t row_bytes = size_t(to.inputs) * value_bytes(format), rows = from.size() / row_bytes;
  require(value_bytes(format) > 1 && from.size() % row_bytes == 0, "the source is not whole rows of floats");
  require(first_output >= 0 && first_output + rows <= size_t(to.outputs), "the rows lie outside the matrix");
  const bool integers = is_integer(to.codes);
  require(to.codes == Codes::none || (integers && to.group_blocks * kBlock <= kMaxFittedSteps),
          "floats cannot be quantized to this format");
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { pack_floats(worker, to, first_output, as_bytes(from).data(), format, rows); });
}

template <class T>
Piece<T> within(const Piece<T>& piece, const Packed& to, int columns) {
  require(to.codes != Codes::none && piece.first_row >= 0 && piece.first_row + piece.rows <= to.outputs &&
              piece.first_column >= 0 && piece.first_column + piece.columns <= columns,
          "the piece lies outside the quantized matrix");
  return piece;
}

template <class T>
Piece<T> as_piece(const Table<const T>& table, const Packed& to, int first_row, int first_column, int columns) {
  const int rows = table.shape(0), width = table.shape(1);
  return within<T>({table.data(), table.stride(0), table.stride(1), first_row, rows, first_column, width}, to, columns);
}

void pack_words(ThreadPool& pool, const Packed& to, int first_row, int first_word, Table<const uint32_t> words) {
  require(!is_ggml(to.codes), "the matrix has no such codes");
  const auto piece = as_piece(words, to, first_row, first_word, to.blocks() * kBlock / word_codes(to.codes));
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { pack_codes(worker, to, piece); });
}

void pack_octets(ThreadPool& pool, const Packed& to, int first_row, int first_word, Table<const uint32_t> octets,
                 std::vector<int> places, int skipped, int rows) {
  require(is_integer(to.codes) && code_bits(to.codes) == 4, "the matrix has no such codes");
  require(octets.shape(0) % 8 == 0 && (octets.shape(1) == 1 || octets.stride(1) == 1) && skipped >= 0 && skipped < 8 &&
              rows > 0 && skipped + rows <= 8 * int(octets.shape(1)) && places.size() == 8,
          "the codes have the wrong shape");
  for (const int place : places) require(place >= 0 && place < 8, "a word has eight places");
  const auto piece =
      within<uint32_t>({octets.data(), 1, octets.stride(0), first_row, rows, first_word, int(octets.shape(0) / 8)}, to,
                       to.blocks() * kBlock / 8);
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { pack_codes_by_column(worker, to, piece, places.data(), skipped); });
}

void pack_headers(ThreadPool& pool, const Packed& to, int first_row, int first_group, Table<const float> values,
                  bool zeros) {
  require(to.codes != Codes::fp4 && !is_ggml(to.codes) && (to.zero_points || !zeros), "the matrix has no such scales");
  const auto piece = as_piece(values, to, first_row, first_group, to.groups());
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { pack_scales(worker, to, piece, zeros); });
}

void pack_byte_headers(ThreadPool& pool, const Packed& to, int first_row, int first_group, Table<const uint8_t> bytes) {
  require(to.codes == Codes::fp4, "the matrix has no such scales");
  const auto piece = as_piece(bytes, to, first_row, first_group, 2 * to.groups());
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { pack_scale_bytes(worker, to, piece); });
}

void pack_trailers(ThreadPool&, const Packed& to, int first_row, Table<const float> scales) {
  require(to.is_nvfp4() && scales.shape(1) == 1, "the matrix has no such scales");
  pack_row_scales(to, as_piece(scales, to, first_row, 0, 1));
}

void pack_ggml(ThreadPool& pool, const Packed& to, int first_row, int first_byte, Table<const uint8_t> bytes) {
  const int struct_bytes = to.block_size() * to.group_blocks / kBlock;
  require(is_ggml(to.codes) && first_byte % struct_bytes == 0 && bytes.shape(1) % struct_bytes == 0 &&
              bytes.stride(1) == 1,
          "the bytes are not whole blocks of the matrix's type");
  const auto piece = as_piece(bytes, to, first_row, first_byte, to.groups() * struct_bytes);
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { pack_structs(worker, to, piece); });
}

void sort_columns(ThreadPool& pool, const Packed& matrix) {
  require(matrix.order && is_integer(matrix.codes), "only integer codes are sorted");
  require(size_t(matrix.blocks()) * matrix.block_size() <= pool.scratch_bytes(), "the threads' scratch is too small");
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) { sort_steps(worker, matrix); });
}

using SampleFields = std::tuple<int, int, float, float, int, float, float, float, float, float, std::optional<Ints>,
                                size_t, std::optional<Ints>, std::optional<Ints>, std::optional<Floats>>;

SampleRequest as_request(const SampleFields& fields, int vocabulary) {
  const auto& [target, top_count, uniform, temperature, top_k, top_p, min_p, presence, frequency, repetition, history,
               prompt_tokens, mask, bias_tokens, bias_values] = fields;
  const SampleRequest request{target,
                              top_count,
                              uniform,
                              temperature,
                              top_k,
                              top_p,
                              min_p,
                              presence,
                              frequency,
                              repetition,
                              as_span(history),
                              prompt_tokens,
                              as_span(mask),
                              as_span(bias_tokens),
                              as_span(bias_values)};
  require(target < vocabulary && request.bias_tokens.size() == request.bias_values.size(), "a draw is inconsistent");
  for (const auto tokens : {request.history, request.bias_tokens}) {
    for (const int32_t token : tokens) require(token >= 0 && token < vocabulary, "a token is not in the vocabulary");
  }
  return request;
}

auto sample_rows(ThreadPool& pool, Matrix logits, const std::vector<SampleFields>& fields) {
  const Rows rows = as_rows(logits, fields.size(), logits.shape(1));
  require(sample_scratch_bytes(rows.width) <= pool.scratch_bytes(), "the threads' scratch is too small");
  std::vector<SampleRequest> requests;
  for (const SampleFields& row : fields) requests.push_back(as_request(row, rows.width));
  std::vector<std::tuple<int, float, int, std::vector<int>, std::vector<float>>> results(requests.size());
  const nb::gil_scoped_release release;
  pool.run([&](Worker& worker) {
    worker.parallel_for(requests.size(), [&](int row) {
      SampleResult result = sample(rows[row], rows.width, requests[row], worker.scratch);
      results[row] = {result.token, result.logprob, result.rank, std::move(result.top_tokens),
                      std::move(result.top_logprobs)};
    });
  });
  return results;
}

#if defined(__x86_64__)
// Linux lets a process use AMX's registers only once it has asked, and refuses where there are none.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// The builds that this processor and its operating system can run, best first.
std::vector<std::string> runnable_builds() {
  std::vector<std::string> builds;
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma");
  const bool avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  const bool bf16 = avx512 && HAS("avx512bf16") && HAS("avx512vnni");
  if (bf16 && HAS("avx512vbmi") && may_use_amx()) builds.push_back("avx512_amx");
  if (bf16) builds.push_back("avx512_bf16");
  if (avx512 && HAS("avx512vnni")) builds.push_back("avx512_vnni");
  if (avx512) builds.push_back("avx512");
  if (avx2 && HAS("avxvnni")) builds.push_back("avx2_vnni");
  if (avx2) builds.push_back("avx2");
#endif
  builds.push_back("portable");
  return builds;
}

void define(nb::module_& module) {
#if defined(__AMX_TILE__)
  require(may_use_amx(), "this process may not use AMX");
#endif
  module.def("runnable_builds", runnable_builds);
  nb::enum_<Format>(module, "Format")
      .value("bf16", Format::bf16)
      .value("fp16", Format::fp16)
      .value("fp32", Format::fp32)
      .value("fp8_e4m3", Format::fp8_e4m3)
      .value("fp8_e5m2", Format::fp8_e5m2)
      .value("int8", Format::int8);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("relu2", Activation::relu2)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::enum_<Codes>(module, "Codes")
      .value("none", Codes::none)
      .value("int4", Codes::int4)
      .value("int4_a8", Codes::int4_a8)
      .value("int8", Codes::int8)
      .value("fp8", Codes::fp8)
      .value("fp4", Codes::fp4)
      .value("ggml", Codes::ggml)
      .value("ggml_a8", Codes::ggml_a8);
  nb::enum_<GgmlType>(module, "GgmlType")
      .value("none", GgmlType::none)
      .value("q4_1", GgmlType::q4_1)
      .value("q5_0", GgmlType::q5_0)
      .value("q5_1", GgmlType::q5_1)
      .value("q2_k", GgmlType::q2_k)
      .value("q3_k", GgmlType::q3_k)
      .value("q4_k", GgmlType::q4_k)
      .value("q5_k", GgmlType::q5_k)
      .value("q6_k", GgmlType::q6_k)
      .value("iq4_nl", GgmlType::iq4_nl)
      .value("iq4_xs", GgmlType::iq4_xs);
  nb::enum_<Update>(module, "Update")
      .value("set", Update::set)
      .value("add", Update::add)
      .value("multiply", Update::multiply);

  // An implicit conversion would hand a kernel the address of a temporary copy.
  const auto buffer = [](const char* name) { return nb::arg(name).noconvert(); };
  const auto maybe_buffer = [](const char* name) { return nb::arg(name).noconvert().none(); };
  nb::class_<Packed>(module, "Packed")
      .def("__init__", make_packed, buffer("data"), "format"_a, "outputs"_a, "inputs"_a, "gated"_a, "experts"_a,
           "codes"_a, "ggml_type"_a, "group"_a, "zero_points"_a, maybe_buffer("order"))
      .def("in_slots", in_slots, buffer("slots"), "slot_bytes"_a);
  nb::class_<Cache>(module, "Cache")
      .def("__init__", make_cache, buffer("pages"), "format"_a, "heads"_a, "head_dim"_a, "latent"_a,
           buffer("span_count"), buffer("spans"), buffer("ranges"), buffer("slots"));
  nb::class_<State>(module, "State")
      .def("__init__", make_state, buffer("pages"), "first_block"_a, "block_bytes"_a, buffer("span_count"),
           buffer("spans"), buffer("slots"));
  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(
          "__init__",
          [](ThreadPool* self, int threads, Bytes scratch) {
            require(threads > 0 && threads <= ThreadPool::kMaxThreads, "a pool has from 1 to 4,095 threads");
            new (self) ThreadPool(threads, as_bytes(scratch));
          },
          "threads"_a, buffer("scratch"), nb::keep_alive<1, 3>())
      .def("pack", pack_rows, "matrix"_a, "first_row"_a, buffer("rows"), "format"_a)
      .def("pack_codes", pack_words, "matrix"_a, "first_row"_a, "first_word"_a, buffer("words"))
      .def("pack_codes_by_column", pack_octets, "matrix"_a, "first_row"_a, "first_word"_a, buffer("octets"), "places"_a,
           "skipped"_a, "rows"_a)
      .def("pack_scales", pack_headers, "matrix"_a, "first_row"_a, "first_group"_a, buffer("values"), "zeros"_a)
      .def("pack_scale_bytes", pack_byte_headers, "matrix"_a, "first_row"_a, "first_group"_a, buffer("scales"))
      .def("pack_row_scales", pack_trailers, "matrix"_a, "first_row"_a, buffer("scales"))
      .def("pack_blocks", pack_ggml, "matrix"_a, "first_row"_a, "first_byte"_a, buffer("blocks"))
      .def("sort_columns", sort_columns, "matrix"_a)
      .def("sample", sample_rows, buffer("logits"), "requests"_a);
  nb::class_<Program>(module, "Program")
      .def(
          "__init__", [](Program* self, ThreadPool& pool, Bytes shared) { new (self) Program{pool, as_bytes(shared)}; },
          "pool"_a, buffer("shared_scratch"), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("__len__", [](const Program& self) { return self.ops.size(); })
      .def("linear", &Program::linear, buffer("rows"), buffer("out"), buffer("x"), maybe_buffer("select"),
           maybe_buffer("order"), maybe_buffer("starts"), maybe_buffer("norm"), "eps"_a, "weight"_a,
           maybe_buffer("bias"), "activation"_a, "alpha"_a, "limit"_a, "cap"_a, "update"_a)
      .def("norm_add", &Program::norm_add, buffer("rows"), buffer("out"), buffer("x"), maybe_buffer("norm"), "eps"_a,
           maybe_buffer("bias"), "scale"_a, "keep"_a)
      .def("act_and_mul", &Program::act_and_mul, buffer("rows"), buffer("out"), buffer("x"), "activation"_a)
      .def("moe_route", &Program::moe_route, buffer("rows"), buffer("weights"), buffer("order"), buffer("starts"),
           buffer("logits"), maybe_buffer("bias"), maybe_buffer("scales"), "sigmoid"_a, "normalize"_a, "scale"_a,
           "groups"_a, "top_groups"_a, "group_best"_a)
      .def("moe_combine", &Program::moe_combine, buffer("rows"), buffer("out"), buffer("expert_out"), buffer("weights"),
           "update"_a)
      .def("linear_attention", &Program::linear_attention, buffer("out"), buffer("qkv"), "decays"_a, "state"_a)
      .def("causal_conv", &Program::causal_conv, buffer("x"), buffer("weights"), maybe_buffer("bias"), "activation"_a,
           "state"_a)
      .def("gated_delta_rule", &Program::gated_delta_rule, buffer("out"), buffer("q"), buffer("k"), buffer("v"),
           buffer("b"), buffer("a"), buffer("a_log"), buffer("dt_bias"), "eps"_a, "state"_a)
      .def("selective_scan", &Program::selective_scan, buffer("out"), buffer("x"), buffer("z"), buffer("b"),
           buffer("c"), buffer("dt"), buffer("a_log"), buffer("dt_bias"), buffer("d"), "min_dt"_a, "max_dt"_a,
           "state"_a)
      .def("apply_gate", &Program::apply_gate, buffer("rows"), buffer("out"), buffer("gates"), "activation"_a,
           maybe_buffer("norm"), "eps"_a)
      .def("embed", &Program::embed, buffer("rows"), buffer("out"), buffer("tokens"), "table"_a, "first_token"_a,
           "update"_a)
      .def("rope_cos_sin", &Program::rope_cos_sin, buffer("rows"), buffer("out"), buffer("positions"),
           buffer("lengths"), "frequencies"_a, "long_frequencies"_a, "axes"_a, "short_tokens"_a, "amplitude"_a)
      .def("rope_and_cache", &Program::rope_and_cache, buffer("queries"), maybe_buffer("keys"), maybe_buffer("values"),
           maybe_buffer("cos_sin"), "interleaved"_a, "cache"_a)
      .def("attend", &Program::attend, buffer("out"), buffer("lse"), buffer("queries"), "cache"_a, "scale"_a, "cap"_a,
           "window"_a, maybe_buffer("sinks"), maybe_buffer("distance_bias"), "merge"_a, "causal"_a,
           maybe_buffer("last_visible"))
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace TONNAGE_BUILD

// The extra step expands TONNAGE_MODULE before NB_MODULE pastes it into a name.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, module) { TONNAGE_BUILD::define(module); }
DEFINE_MODULE(TONNAGE_MODULE)
