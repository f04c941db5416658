// The inner loop of high bf16 tiles with AVX2, in assembly. It has no register to spare, so a compiler either moves a
// sum to the stack, or adds instructions, which slow it by a twentieth when another thread shares the core.
#pragma once

#include "formats.h"

namespace TONNAGE_BUILD {

#if defined(TONNAGE_AVX2)
constexpr bool has_assembly(Format format, int rows) { return format == Format::bf16 && rows >= 5; }

#define TONNAGE_ROW(row, left, right)                     \
  ".if %c[rows] > " #row "\n"                             \
  "  vbroadcastss " #row "*128+\\step*4(%%r9), %%ymm14\n" \
  "  vfmadd231ps %%ymm14, %%ymm12, %" #left "\n"          \
  "  vfmadd231ps %%ymm14, %%ymm13, %" #right "\n"         \
  ".endif\n"

// Adds 16 columns of a block, whose steps take 64 bytes each, times rows of operands that take 128. Every four steps,
// it prefetches at `ahead`, and moves that on by `ahead_step`.
template <int Rows>
TONNAGE_INLINE void add_block(Vec (&sums)[Rows][2], const std::byte* block, const std::byte* operands,
                              const std::byte* ahead, ptrdiff_t ahead_step) {
  Vec unused[2] = {};
  Vec(&sixth)[2] = Rows == 6 ? sums[Rows - 1] : unused;
  asm volatile(
      "mov %[block], %%r8; mov %[operands], %%r9; mov %[ahead], %%r10; lea 128(%%r9), %%r11\n"
      "vpcmpeqd %%ymm15, %%ymm15, %%ymm15; vpslld $16, %%ymm15, %%ymm15\n"
      "1: prefetcht1 (%%r10)\n"
      ".irp step, 0, 1, 2, 3\n"
      ".if \\step & 1\n"
      "  vpand (\\step-1)*64(%%r8), %%ymm15, %%ymm12; vpand (\\step-1)*64+32(%%r8), %%ymm15, %%ymm13\n"
      ".else\n"
      "  vmovups \\step*64(%%r8), %%ymm12; vmovups \\step*64+32(%%r8), %%ymm13\n"
      "  vpslld $16, %%ymm12, %%ymm12; vpslld $16, %%ymm13, %%ymm13\n"
      ".endif\n"
      TONNAGE_ROW(0, 0, 1) TONNAGE_ROW(1, 2, 3) TONNAGE_ROW(2, 4, 5)
      TONNAGE_ROW(3, 6, 7) TONNAGE_ROW(4, 8, 9) TONNAGE_ROW(5, 10, 11)
      ".endr\n"
      "add $256, %%r8; add $16, %%r9; add %[ahead_step], %%r10; cmp %%r11, %%r9; jne 1b"
      : "+x"(sums[0][0]), "+x"(sums[0][1]), "+x"(sums[1][0]), "+x"(sums[1][1]), "+x"(sums[2][0]), "+x"(sums[2][1]),
        "+x"(sums[3][0]), "+x"(sums[3][1]), "+x"(sums[4][0]), "+x"(sums[4][1]), "+x"(sixth[0]), "+x"(sixth[1])
      : [block] "r"(block), [operands] "r"(operands), [ahead] "r"(ahead), [ahead_step] "r"(ahead_step), [rows] "i"(Rows)
      : "r8", "r9", "r10", "r11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}
#undef TONNAGE_ROW
#else
constexpr bool has_assembly(Format, int) { return false; }

template <class... Arguments>
void add_block(Arguments&&...);
#endif

}  // namespace TONNAGE_BUILD
