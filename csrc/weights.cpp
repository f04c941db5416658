// Rows into and out of a packed matrix: packing while loading, and embedding look-ups.
#include "ops.h"

namespace TONNAGE_BUILD {
namespace {

// Sixteen outputs fill whole cache lines of a block, so no two threads write the same line.
constexpr int kPackRows = 16;

template <Format To, Format From>
void pack_rows(const Packed& to, int first_output, const std::byte* from, int rows) {
  for (int first = 0; first < to.inputs; first += kBlock) {  // a block at a time, which stays in L1
    const int last = std::min(first + kBlock, to.inputs);
    for (int row = 0; row < rows; ++row) {
      const int slot = to.slot(first_output + row);
      Bits<To>* out = reinterpret_cast<Bits<To>*>(to.panel(slot / kBlock)) + place<To>(0, slot % kBlock);
      const Bits<From>* in = reinterpret_cast<const Bits<From>*>(from) + size_t(row) * to.inputs;
      int step = first;
      if constexpr (To == Format::bf16 && From == To) {
        for (; step + 1 < last; step += 2) store(out + place<To>(step, 0), load<uint32_t>(in + step));
      }
      for (; step < last; ++step) {
        if constexpr (From == To) out[place<To>(step, 0)] = in[step];
        else out[place<To>(step, 0)] = encode<To>(decode<From>(in[step]));
      }
    }
  }
}

}  // namespace

void pack(Worker& worker, const Packed& to, int first_output, const std::byte* from, Format format, int rows) {
  worker.share(ceil_div(rows, kPackRows), [&](int item) {
    const int first = item * kPackRows, count = std::min(kPackRows, rows - first);
    const std::byte* source = from + size_t(first) * to.inputs * value_bytes(format);
    with_format(to.format, [&](auto target) {
      with_format(format, [&](auto origin) {
        constexpr Format kTo = decltype(target)::value, kFrom = decltype(origin)::value;
        if constexpr (value_bytes(kTo) > 1 && value_bytes(kFrom) > 1) {
          pack_rows<kTo, kFrom>(to, first_output + first, source, count);
        }
      });
    });
  });
}

void Embed::operator()(Worker& worker) const {
  worker.share(*rows, [&](int row) {
    const int token = std::clamp(tokens[row], 0, table.outputs - 1);
    with_format(table.format, [&](auto constant) {
      constexpr Format F = constant();
      const auto* panel = reinterpret_cast<const Bits<F>*>(table.panel(token / kBlock));
      for (int step = 0; step < table.inputs; ++step) out[row][step] = decode<F>(panel[place<F>(step, token % kBlock)]);
    });
  });
}

}  // namespace TONNAGE_BUILD
