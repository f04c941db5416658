#include "weights.h"

#include "ggml_tile.h"
#include "ops.h"
#include "quantize.h"

namespace TONNAGE_BUILD {
namespace {

// Sixteen outputs fill whole cache lines of a block, so no two threads write the same line.
constexpr int kPackRows = 16;
// Codes that come by column are transposed in strips: a cache line of each step, for as many words as stay in L1 until
// they are packed.
constexpr int kStripOctets = 16, kStripRows = 8 * kStripOctets, kStripWords = 32;

// One output of a quantized matrix.
class Column {
 public:
  Column() = default;
  Column(const Packed& matrix, int output)
      : panel_(matrix.panel(matrix.slot(output) / kBlock)), index_(matrix.slot(output) % kBlock) {}

  uint32_t* words(size_t block_offset) const { return reinterpret_cast<uint32_t*>(panel_ + block_offset) + index_; }
  uint8_t* bytes(size_t block_offset) const { return reinterpret_cast<uint8_t*>(panel_ + block_offset) + index_; }
  uint16_t* header(size_t header_offset) const { return reinterpret_cast<uint16_t*>(panel_ + header_offset) + index_; }
  float& row_scale(const Packed& matrix) const {
    return reinterpret_cast<float*>(panel_ + matrix.row_scales_offset())[index_];
  }

 private:
  std::byte* panel_ = nullptr;
  int index_ = 0;
};

// From the codes in order to their places in code_shift().
template <Codes C, class Word>
TONNAGE_INLINE Word arrange(Word word) {
  const auto exchange = [&](int distance, uint32_t mask) {
    const Word differing = (word ^ word >> distance) & mask;
    word ^= differing | differing << distance;
  };
  if constexpr (C == Codes::int4) exchange(4, 0x00f000f0);
  exchange(8, 0x0000ff00);
  if constexpr (C == Codes::int4_a8) exchange(4, 0x00f000f0);
  return word;
}

template <class Body>
void parallel_for_rows(Worker& worker, int rows, Body body) {
  worker.parallel_for(ceil_div(rows, kPackRows),
                      [&](int item) { body(item * kPackRows, std::min(kPackRows, rows - item * kPackRows)); });
}

template <Format To, Format From>
void copy_rows(const Packed& to, int first_output, const Bits<From>* from, int rows) {
  for (int first = 0; first < to.inputs; first += kBlock) {  // a block at a time, which stays in L1
    const int last = std::min(first + kBlock, to.inputs);
    for (int row = 0; row < rows; ++row) {
      const int slot = to.slot(first_output + row);
      Bits<To>* out = reinterpret_cast<Bits<To>*>(to.panel(slot / kBlock)) + place<To>(0, slot % kBlock);
      const Bits<From>* in = from + size_t(row) * to.inputs;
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

// A vector holds one step of kLanes outputs, which are fitted side by side.
template <Codes C, Format From>
void quantize_rows(const Packed& to, int first_output, const Bits<From>* from, int rows) {
  Column columns[kLanes];
  for (int row = 0; row < rows; ++row) columns[row] = Column(to, first_output + row);
  for (int group = 0; group < to.groups(); ++group) {
    const int first = group * to.group_blocks * kBlock, count = std::min(to.group_blocks * kBlock, to.inputs - first);
    Vec values[kMaxFittedSteps];
    std::fill_n(values, round_up(count, kBlock), Vec{});
    for (int row = 0; row < rows; ++row) {
      const Bits<From>* in = from + size_t(row) * to.inputs + first;
      for (int step = 0; step < count; ++step) values[step][row] = decode<From>(in[step]);
    }
    const Grid grid = fit_grid(C, to.zero_points, {values, size_t(count)});
    for (int row = 0; row < rows; ++row) {
      uint16_t* header = columns[row].header(to.header_offset(group));
      header[0] = encode<Format::fp16>(grid.scale[row] * kScaleGain);
      if (to.zero_points) header[kBlock] = encode<Format::fp16>(grid.zero[row]);
    }
    const size_t offset = to.header_offset(group) + to.header_bytes();
    for (int word = 0; word * word_codes(C) < count; ++word) {
      BitVec words{};
      for (int i = 0; i < word_codes(C); ++i) {
        words |= (BitVec) __builtin_convertvector(grid.code(values[word * word_codes(C) + i]), IntVec)
                 << code_shift(C, i);
      }
      for (int row = 0; row < rows; ++row) columns[row].words(offset)[word * kBlock] = words[row];
    }
  }
}

template <Codes C>
void copy_words(const Packed& to, const Piece<uint32_t>& words, int first, int rows) {
  constexpr int kBlockWords = kBlock / word_codes(C);
  Column columns[kPackRows];
  for (int row = 0; row < rows; ++row) columns[row] = Column(to, words.first_row + first + row);
  const bool adjacent = rows == kPackRows && columns[kPackRows - 1].words(0) == columns[0].words(0) + kPackRows - 1;
  for (int i = 0; i < words.columns; ++i) {
    const int word = words.first_column + i;
    const size_t offset = to.block_offset(word / kBlockWords) + word % kBlockWords * kBlock * sizeof(uint32_t);
    uint32_t gathered[kPackRows];
    const uint32_t* line = words.row_stride == 1 ? words.data + first + i * words.column_stride : gathered;
    if (words.row_stride == 1) prefetch(line + kPackRows);  // the processor does not follow so many streams
    else for (int row = 0; row < rows; ++row) gathered[row] = words(first + row, i);
    if constexpr (C == Codes::fp8) {
      for (int step = 0; step < 4; ++step) {
        for (int row = 0; row < rows; ++row) columns[row].bytes(offset)[step * kBlock] = line[row] >> 8 * step;
      }
    } else if (adjacent) {
      for (int row = 0; row < kPackRows; row += kLanes) {
        store(columns[0].words(offset) + row, arrange<C>(load<BitVec>(line + row)));
      }
    } else {
      for (int row = 0; row < rows; ++row) *columns[row].words(offset) = arrange<C>(line[row]);
    }
  }
}

// In each lane, the N words are a square of fields. It trades quarters, at each size.
template <int N, class Words>
TONNAGE_INLINE void transpose_fields(Words (&words)[N]) {
  constexpr int kSizes = std::countr_zero(unsigned(N));
  UNROLL for (int size = 1; size <= kSizes; ++size) {
    const int distance = N >> size, shift = 32 >> size;
    UNROLL for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      const Words differing = (words[i] >> shift ^ words[i + distance]) & (0xffffffffu / ((1u << shift) + 1));
      words[i + distance] ^= differing;
      words[i] ^= differing << shift;
    }
  }
}

// From eight steps of a strip of codes, each `stride` words after the last, to a word for each row.
void transpose_strip(const uint32_t* from, ptrdiff_t stride, int octets, const int* places, uint32_t* to) {
  uint32_t lines[8][kStripOctets];
  const bool whole = octets == kStripOctets;
  for (int step = 0; step < 8; ++step) {
    if (whole) prefetch(from + step * stride + kStripOctets);
    else std::fill(std::copy_n(from + step * stride, octets, lines[step]), std::end(lines[step]), 0);
  }
  for (int octet = 0; octet < kStripOctets; octet += kLanes) {
    BitVec square[8];
    UNROLL for (int i = 0; i < 8; ++i) square[i] = load<BitVec>((whole ? from + i * stride : lines[i]) + octet);
    transpose_fields(square);
    UNROLL for (int i = 0; i < 8; ++i) store(lines[i] + octet, square[i]);
  }
  const uint32_t* by_row[8];
  UNROLL for (int row = 0; row < 8; ++row) by_row[row] = lines[places[row]];
  for (int octet = 0; octet < kStripOctets; ++octet) {
    UNROLL for (int row = 0; row < 8; ++row) to[8 * octet + row] = by_row[row][octet];
  }
}

// One byte of each of a panel's columns. It is as wide in every build.
using Line = uint32_t __attribute__((vector_size(kBlock)));
struct __attribute__((packed, may_alias)) StoredLine {
  Line bits;
};

// The columns' words are first cut into lines, so that a step moves as one vector.
template <Codes C>
void sort_panel(const Packed& matrix, std::byte* panel, StoredLine* unsorted) {
  constexpr int kCodes = word_codes(C), kBlockWords = kBlock / kCodes;
  constexpr uint32_t kMask = 0x01010101u * ((1 << code_bits(C)) - 1);
  const auto for_each_word = [&](auto body) {
    for (int block = 0; block < matrix.blocks(); ++block) {
      auto* words = reinterpret_cast<StoredLine*>(panel + matrix.block_offset(block));
      for (int word = 0; word < kBlockWords; ++word) body(block * kBlockWords + word, words + 4 * word);
    }
  };
  for_each_word([&](int word, const StoredLine* words) {
    Line lines[4] = {words[0].bits, words[1].bits, words[2].bits, words[3].bits};
    transpose_fields(lines);
    UNROLL for (int i = 0; i < 4; ++i) unsorted[4 * word + i].bits = lines[i];
  });
  for_each_word([&, order = matrix.order, inputs = matrix.inputs](int word, StoredLine* words) {
    Line lines[4] = {};
    UNROLL for (int i = 0; i < kCodes; ++i) {
      if (word * kCodes + i >= inputs) break;
      const unsigned step = std::min<unsigned>(order[word * kCodes + i], inputs - 1);
      const unsigned bit = step / kCodes * 32 + code_shift(C, step % kCodes);
      lines[code_shift(C, i) / 8] |= (unsorted[bit / 8].bits >> bit % 8 & kMask) << code_shift(C, i) % 8;
    }
    transpose_fields(lines);
    UNROLL for (int i = 0; i < 4; ++i) words[i].bits = lines[i];
  });
}

template <class Type>
void copy_structs(const Packed& to, const Piece<uint8_t>& bytes, int first, int rows) {
  constexpr int kWords = Type::kBytes / 4, kSkipped = Type::kLoneAt == 0 ? 2 : 0;
  Column columns[kPackRows];
  for (int row = 0; row < rows; ++row) columns[row] = Column(to, bytes.first_row + first + row);
  for (int at = 0; at < bytes.columns; at += Type::kBytes) {
    const size_t offset = size_t(bytes.first_column + at) * kBlock;
    for (int row = 0; row < rows; ++row) {
      const uint8_t* from = bytes.data + (first + row) * bytes.row_stride + at;
      uint32_t* words = columns[row].words(offset);
      for (int word = 0; word < kWords; ++word) words[word * kBlock] = load<uint32_t>(from + kSkipped + 4 * word);
      if constexpr (Type::kLoneAt >= 0) {
        *columns[row].header(offset + kWords * ggml::kLineBytes) = load<uint16_t>(from + Type::kLoneAt);
      }
    }
  }
}

template <class Put>
void look_up_ggml(Packed table, int token, Put put) {
  table.codes = Codes::ggml;
  for (int first = 0; first < table.blocks(); first += kUnpackedBlocks) {
    UnpackedBlock blocks[kUnpackedBlocks];
    const int count = std::min(kUnpackedBlocks, table.blocks() - first);
    unpack_ggml(table, table.panel(token / kBlock) + table.block_offset(first), count, blocks);
    for (int block = 0; block < count; ++block) {
      float values[kBlock];
      dequantize_column(blocks[block], token % kBlock, values);
      for (int step = 0; step < kBlock; ++step) put((first + block) * kBlock + step, values[step]);
    }
  }
}

template <Codes C, class Put>
void look_up(const Packed& table, int token, Put put) {
  const Column column(table, token);
  for (int block = 0; block < table.blocks(); ++block) {
    const uint16_t* header = column.header(table.header_offset(block / table.group_blocks));
    const float scale = decode<Format::fp16>(header[0]) / kScaleGain;
    const float zero = table.zero_points ? decode<Format::fp16>(header[kBlock]) : middle_code(C);
    const size_t offset = table.block_offset(block);
    for (int i = 0; i < std::min(kBlock, table.inputs - block * kBlock); ++i) {
      const float code = C == Codes::fp8 ? decode<Format::fp8_e4m3>(column.bytes(offset)[i * kBlock])
                                         : column.words(offset)[i / word_codes(C) * kBlock] >> code_shift(C, i) &
                                               ((1 << code_bits(C)) - 1);
      put(table.order ? table.order[block * kBlock + i] : block * kBlock + i, scale * (code - zero));
    }
  }
}

template <class Put>
void look_up_fp4(const Packed& table, int token, Put put) {
  const Column column(table, token);
  const int group = table.is_nvfp4() ? kBlock / 2 : kBlock;
  for (int first = 0; first < table.inputs; first += group) {
    const uint8_t byte = *column.bytes(table.scale_bytes_offset(first / group));
    const float scale = table.is_nvfp4() ? decode<Format::fp8_e4m3>(byte) * column.row_scale(table)
                                         : std::bit_cast<float>(uint32_t(byte) << 23);
    const uint32_t* words = column.words(table.block_offset(first / kBlock));
    for (int step = first; step < std::min(first + group, table.inputs); ++step) {
      put(step, 0.5f * kDoubledFp4[words[step % kBlock / 8 * kBlock] >> code_shift(Codes::fp4, step) & 15] * scale);
    }
  }
}

}  // namespace

void pack_floats(Worker& worker, const Packed& to, int first_output, const std::byte* from, Format format, int rows) {
  parallel_for_rows(worker, rows, [&](int first, int count) {
    with_format(format, [&](auto origin) {
      constexpr Format kFrom = decltype(origin)::value;
      if constexpr (value_bytes(kFrom) > 1) {
        const auto* source = reinterpret_cast<const Bits<kFrom>*>(from) + size_t(first) * to.inputs;
        if (to.codes == Codes::none) {
          return with_format(to.format, [&](auto target) {
            constexpr Format kTo = decltype(target)::value;
            if constexpr (value_bytes(kTo) > 1) copy_rows<kTo, kFrom>(to, first_output + first, source, count);
          });
        }
        const auto quantize = to.codes == Codes::int8   ? quantize_rows<Codes::int8, kFrom>
                              : to.codes == Codes::int4 ? quantize_rows<Codes::int4, kFrom>
                                                        : quantize_rows<Codes::int4_a8, kFrom>;
        for (int row = 0; row < count; row += kLanes) {
          quantize(to, first_output + first + row, source + size_t(row) * to.inputs, std::min(kLanes, count - row));
        }
      }
    });
  });
}

void pack_codes(Worker& worker, const Packed& to, const Piece<uint32_t>& words) {
  parallel_for_rows(worker, words.rows, [&](int first, int rows) {
    with_codes(to.codes, [&](auto constant) {
      constexpr Codes C = constant() == Codes::fp4 ? Codes::int4 : constant();
      if constexpr (!is_ggml(C)) copy_words<C>(to, words, first, rows);
    });
  });
}

void pack_codes_by_column(Worker& worker, const Packed& to, const Piece<uint32_t>& octets, const int* places,
                          int skipped) {
  const int end = skipped + octets.rows;
  const auto copy = to.codes == Codes::int4 ? copy_words<Codes::int4> : copy_words<Codes::int4_a8>;
  worker.parallel_for(ceil_div(end, kStripRows), [&](int strip) {
    const int base = strip * kStripRows, first = std::max(base, skipped),
              rows = std::min(base + kStripRows, end) - first;
    for (int word = 0; word < octets.columns; word += kStripWords) {
      uint32_t transposed[kStripWords][kStripRows];
      const Piece<uint32_t> words{transposed[0] + (first - base),
                                  1,
                                  kStripRows,
                                  octets.first_row + first - skipped,
                                  rows,
                                  octets.first_column + word,
                                  std::min(kStripWords, octets.columns - word)};
      for (int i = 0; i < words.columns; ++i) {
        transpose_strip(octets.data + 8 * (word + i) * octets.column_stride + strip * kStripOctets,
                        octets.column_stride, ceil_div(first + rows - base, 8), places, transposed[i]);
      }
      for (int row = 0; row < rows; row += kPackRows) copy(to, words, row, std::min(kPackRows, rows - row));
    }
  });
}

void pack_scales(Worker& worker, const Packed& to, const Piece<float>& values, bool zeros) {
  const float gain = zeros ? 1 : kScaleGain;
  parallel_for_rows(worker, values.rows, [&](int first, int rows) {
    Column columns[kPackRows];
    for (int row = 0; row < rows; ++row) columns[row] = Column(to, values.first_row + first + row);
    for (int i = 0; i < values.columns; ++i) {
      const size_t offset = to.header_offset(values.first_column + i) + (zeros ? kScalesBytes : 0);
      for (int row = 0; row < rows; ++row) {
        *columns[row].header(offset) = encode<Format::fp16>(values(first + row, i) * gain);
      }
    }
  });
}

void pack_scale_bytes(Worker& worker, const Packed& to, const Piece<uint8_t>& scales) {
  parallel_for_rows(worker, scales.rows, [&](int first, int rows) {
    Column columns[kPackRows];
    for (int row = 0; row < rows; ++row) columns[row] = Column(to, scales.first_row + first + row);
    for (int i = 0; i < scales.columns; ++i) {
      const size_t offset = to.scale_bytes_offset(scales.first_column + i);
      for (int row = 0; row < rows; ++row) *columns[row].bytes(offset) = scales(first + row, i);
    }
  });
}

void pack_row_scales(const Packed& to, const Piece<float>& scales) {
  for (int row = 0; row < scales.rows; ++row) Column(to, scales.first_row + row).row_scale(to) = scales(row, 0);
}

void pack_structs(Worker& worker, const Packed& to, const Piece<uint8_t>& bytes) {
  parallel_for_rows(worker, bytes.rows, [&](int first, int rows) {
    with_ggml_type(to.ggml_type, [&]<class Type>(Type) { copy_structs<Type>(to, bytes, first, rows); });
  });
}

void sort_steps(Worker& worker, const Packed& matrix) {
  const auto sort = matrix.codes == Codes::int8   ? sort_panel<Codes::int8>
                    : matrix.codes == Codes::int4 ? sort_panel<Codes::int4>
                                                  : sort_panel<Codes::int4_a8>;
  worker.parallel_for(matrix.panels(), [&](int panel) {
    sort(matrix, matrix.panel(panel), reinterpret_cast<StoredLine*>(worker.scratch));
  });
}

void Embed::operator()(Worker& worker) const {
  worker.parallel_for(*rows, [&](int row) {
    const int token = tokens[row] - first_token;
    const auto put = [to = out[row], this](int step, float value) {
      to[step] = update == Update::set ? value : update == Update::add ? to[step] + value : to[step] * value;
    };
    if (token < 0 || token >= table.outputs) {
      for (int step = 0; step < table.inputs; ++step) put(step, 0);
      return;
    }
    if (table.codes != Codes::none) {
      return with_codes(table.codes, [&](auto constant) {
        if constexpr (constant() == Codes::fp4) look_up_fp4(table, token, put);
        else if constexpr (is_ggml(constant())) look_up_ggml(table, token, put);
        else look_up<constant()>(table, token, put);
      });
    }
    with_format(table.format, [&](auto constant) {
      constexpr Format F = constant();
      const auto* panel = reinterpret_cast<const Bits<F>*>(table.panel(token / kBlock));
      for (int step = 0; step < table.inputs; ++step) put(step, decode<F>(panel[place<F>(step, token % kBlock)]));
    });
  });
}

}  // namespace TONNAGE_BUILD
