// The Python module. Every entry point checks the types, shapes and sizes of the buffers that it is handed; the caller
// keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "ops.h"
#include "sample.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace TONNAGE_BUILD {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Bytes = Array<uint8_t>;
using Ints = Array<const int32_t>;
using Floats = Array<const float>;
using Matrix = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

std::span<std::byte> as_bytes(const Bytes& array) { return {reinterpret_cast<std::byte*>(array.data()), array.size()}; }

template <class T>
std::span<const T> as_span(const std::optional<Array<const T>>& array) {
  return array ? std::span<const T>(array->data(), array->size()) : std::span<const T>();
}

Rows as_rows(const Matrix& matrix, size_t rows, int width) {
  require(matrix.shape(0) >= rows && int(matrix.shape(1)) == width, "an activation buffer has the wrong shape");
  require(width == 1 || matrix.stride(1) == 1, "the values of an activation row must be adjacent");
  return {matrix.data(), matrix.stride(0), width};
}

Rows as_rows(const Matrix& matrix) { return as_rows(matrix, 0, matrix.shape(1)); }

const float* optional_vector(const std::optional<Floats>& array, int size) {
  require(!array || int(array->size()) == size, "a norm or bias has the wrong size");
  return as_span(array).data();
}

void make_packed(Packed* self, Bytes data, Format format, int outputs, int inputs, bool gated) {
  new (self) Packed{as_bytes(data).data(), format, outputs, inputs, gated};
  require(value_bytes(format) > 1, "weights must be 16-bit or 32-bit floats");
  require(data.size() >= self->panels() * self->panel_bytes(), "the buffer is too small for the packed matrix");
}

void make_cache(Cache* self, nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu> pages, Format format, int heads,
                int head_dim, Ints span_count, Ints spans, Ints ranges, Ints slots) {
  new (self) Cache{reinterpret_cast<std::byte*>(pages.data()), pages.stride(0), format, heads, head_dim,
                   span_count.data(), reinterpret_cast<const Span*>(spans.data()),
                   reinterpret_cast<const PageRange*>(ranges.data()), slots.data()};
  require(pages.stride(1) == 1 && pages.shape(1) == heads * self->head_bytes(), "a page has the wrong size");
  require(spans.ndim() == 2 && spans.shape(1) == 3 && ranges.size() == spans.size(), "a page table has the wrong shape");
}

// A recording: operations that the team runs in order, with no Python between them.
struct Program {
  Team& team;
  std::span<std::byte> shared;
  std::vector<std::function<void(Worker&)>> ops = {};

  void require_scratch(size_t bytes) const { require(bytes <= team.scratch_bytes(), "the threads' scratch is too small"); }

  void linear(Ints rows, Matrix out, Matrix in, std::optional<Ints> select, std::optional<Floats> norm, float eps,
              const Packed& weight, std::optional<Floats> bias, Activation activation, bool accumulate) {
    const size_t most_rows = out.shape(0);
    require_scratch(Linear::scratch_bytes());
    require(shared.size() >= most_rows * weight.blocks() * kBlock * sizeof(float), "the shared scratch is too small");
    require(!select || select->size() >= most_rows, "too few rows can be selected");
    ops.push_back(Linear{rows.data(), as_rows(out, 0, weight.gated ? weight.outputs / 2 : weight.outputs),
                         as_rows(in, select ? 0 : most_rows, weight.inputs), as_span(select).data(),
                         {optional_vector(norm, weight.inputs), eps}, weight, optional_vector(bias, weight.outputs),
                         activation, accumulate, shared.data()});
  }

  void embed(Ints rows, Matrix out, Ints tokens, const Packed& table) {
    ops.push_back(Embed{rows.data(), as_rows(out, tokens.size(), table.inputs), tokens.data(), table});
  }

  void angles(Ints rows, Matrix out, Ints positions, std::vector<float> frequencies, float amplitude) {
    const Rows table = as_rows(out, positions.size(), 2 * frequencies.size());
    ops.push_back(Angles{rows.data(), table, positions.data(), std::move(frequencies), amplitude});
  }

  void rotate_and_store(Matrix queries, Matrix keys, Matrix values, Matrix angles, bool interleaved, const Cache& cache) {
    const int rows = queries.shape(0), width = cache.heads * cache.head_dim;
    require(queries.shape(1) % width == 0 && int(angles.shape(1)) <= cache.head_dim, "the heads have the wrong shape");
    ops.push_back(RotateAndStore{as_rows(queries), as_rows(keys, rows, width), as_rows(values, rows, width),
                                 as_rows(angles, rows, angles.shape(1)), interleaved, cache});
  }

  void attend(Matrix out, Matrix log_sums, Matrix queries, const Cache& cache, float scale, int window, bool merge) {
    const int rows = queries.shape(0), width = queries.shape(1);
    require(width % (cache.heads * cache.head_dim) == 0, "the heads have the wrong shape");
    const Attend op{as_rows(out, rows, width), as_rows(log_sums, rows, width / cache.head_dim), as_rows(queries),
                    cache, scale, window, merge, shared};
    require_scratch(op.scratch_bytes());
    ops.push_back(op);
  }

  void run(size_t first, size_t last) {
    require(first <= last && last <= ops.size(), "no such operations were recorded");
    team.run([&](Worker& worker) {
      for (size_t op = first; op < last; ++op) ops[op](worker);
    });
  }
};

void pack_rows(Team& team, const Packed& to, int first_output, Bytes from, Format format) {
  const size_t row_bytes = size_t(to.inputs) * value_bytes(format), rows = from.size() / row_bytes;
  require(value_bytes(format) > 1 && from.size() % row_bytes == 0, "the source is not whole rows of floats");
  require(first_output >= 0 && first_output + rows <= size_t(to.outputs), "the rows lie outside the matrix");
  const nb::gil_scoped_release release;
  team.run([&](Worker& worker) { pack(worker, to, first_output, as_bytes(from).data(), format, rows); });
}

using DrawFields = std::tuple<int, int, float, float, int, float, float, float, float, float, std::optional<Ints>,
                              size_t, std::optional<Ints>, std::optional<Ints>, std::optional<Floats>>;

Draw as_draw(const DrawFields& fields, int vocabulary) {
  const auto& [target, top_count, uniform, temperature, top_k, top_p, min_p, presence, frequency, repetition, history,
               prompt_tokens, allowed, bias_tokens, bias_values] = fields;
  const Draw draw{target, top_count, uniform, temperature, top_k, top_p, min_p, presence, frequency, repetition,
                  as_span(history), prompt_tokens, as_span(allowed), as_span(bias_tokens), as_span(bias_values)};
  require(target < vocabulary && draw.bias_tokens.size() == draw.bias_values.size(), "a draw is inconsistent");
  for (const auto tokens : {draw.history, draw.allowed, draw.bias_tokens}) {
    for (const int32_t token : tokens) require(token >= 0 && token < vocabulary, "a token is not in the vocabulary");
  }
  return draw;
}

auto sample_rows(Team& team, Matrix logits, const std::vector<DrawFields>& fields) {
  const Rows rows = as_rows(logits, fields.size(), logits.shape(1));
  require(sample_scratch_bytes(rows.width) <= team.scratch_bytes(), "the threads' scratch is too small");
  std::vector<Draw> draws;
  for (const DrawFields& row : fields) draws.push_back(as_draw(row, rows.width));
  std::vector<std::tuple<int, float, int, std::vector<int>, std::vector<float>>> results(draws.size());
  const nb::gil_scoped_release release;
  team.run([&](Worker& worker) {
    worker.share(draws.size(), [&](int row) {
      Drawn drawn = sample(rows[row], rows.width, draws[row], worker.scratch);
      results[row] = {drawn.token, drawn.logprob, drawn.rank, std::move(drawn.top_tokens), std::move(drawn.top_logprobs)};
    });
  });
  return results;
}

// The builds that this processor and its operating system can run, best first.
std::vector<std::string> runnable_builds() {
  std::vector<std::string> builds;
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma");
  const bool avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (avx512 && HAS("avx512bf16") && HAS("avx512vnni")) builds.push_back("avx512_bf16");
  if (avx512) builds.push_back("avx512");
  if (avx2) builds.push_back("avx2");
#endif
  builds.push_back("portable");
  return builds;
}

void define(nb::module_& module) {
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
      .value("gelu_tanh", Activation::gelu_tanh);

  // An implicit conversion would hand a kernel the address of a temporary copy.
  const auto buffer = nb::arg().noconvert();
  const auto maybe_buffer = nb::arg().noconvert().none();
  const nb::arg value;
  nb::class_<Packed>(module, "Packed").def("__init__", make_packed, buffer, value, value, value, value);
  nb::class_<Cache>(module, "Cache")
      .def("__init__", make_cache, buffer, value, value, value, buffer, buffer, buffer, buffer);
  nb::class_<Team>(module, "Team")
      .def(
          "__init__",
          [](Team* self, int threads, Bytes scratch) {
            require(threads > 0, "a team needs a thread");
            new (self) Team(threads, as_bytes(scratch));
          },
          value, buffer, nb::keep_alive<1, 3>())
      .def("pack", pack_rows, value, value, buffer, value)
      .def("sample", sample_rows, buffer, value);
  nb::class_<Program>(module, "Program")
      .def(
          "__init__", [](Program* self, Team& team, Bytes shared) { new (self) Program{team, as_bytes(shared)}; },
          value, buffer, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("__len__", [](const Program& self) { return self.ops.size(); })
      .def("linear", &Program::linear, buffer, buffer, buffer, maybe_buffer, maybe_buffer, value, value, maybe_buffer,
           value, value)
      .def("embed", &Program::embed, buffer, buffer, buffer, value)
      .def("angles", &Program::angles, buffer, buffer, buffer, value, value)
      .def("rotate_and_store", &Program::rotate_and_store, buffer, buffer, buffer, buffer, value, value)
      .def("attend", &Program::attend, buffer, buffer, buffer, value, value, value, value)
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace TONNAGE_BUILD

// The extra step expands TONNAGE_MODULE before NB_MODULE pastes it into a name.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, module) { TONNAGE_BUILD::define(module); }
DEFINE_MODULE(TONNAGE_MODULE)
