// Prints the machine's limits on all the given threads: bytes read a second, then multiply-adds a second with the
// instructions that serve 16-bit, int8 and int4 weights best.
#include <immintrin.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
#define REG "%zmm"
constexpr int kLanes = 16;
#else
#define REG "%ymm"
constexpr int kLanes = 8;
#endif
using Vec = int __attribute__((vector_size(4 * kLanes)));

// Twelve independent sums, which is more than any of these instructions needs to hide its latency.
#define TWELVE(code) asm volatile(".irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" code "\n.endr")
#define ONTO_SUM(instruction) instruction " " REG "15," REG "15," REG "\\i"

int threads;

template <class Work>
double best_rate(double amount_each, Work work) {
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> pool;
      for (int index = 0; index < threads; ++index) pool.emplace_back(work, index);
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, threads * amount_each / taken.count());
  }
  return best;
}

template <class Step>
double products(int per_lane, Step step) {
  constexpr int kSteps = 50'000'000;
  return best_rate(12.0 * kSteps * kLanes * per_lane, [&](int) {
    asm volatile("vzeroall");
    for (int i = 0; i < kSteps; ++i) step();
  });
}

double bandwidth() {
  constexpr size_t kEach = 512 << 20, kCount = kEach / sizeof(Vec);
  void* memory = mmap(nullptr, threads * kEach, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, threads * kEach, MADV_HUGEPAGE);
  std::memset(memory, 1, threads * kEach);
  double best = 0;
  for (const size_t streams : {1, 2, 4, 8}) {
    best = std::max(best, best_rate(kEach, [&](int index) {
      const Vec* values = static_cast<Vec*>(memory) + index * kCount;
      Vec seen{};
      for (size_t i = 0; i < kCount / streams; i += 2) {
        for (size_t at = i; at < kCount; at += kCount / streams) seen |= values[at] | values[at + 1];
      }
      asm volatile("" : : "v"(seen));
    }));
  }
  return best;
}

#if defined(__AMX_TILE__)
// Four independent sums of 16 x 16. A product of bytes has twice the depth of one of bf16.
#define FOUR_TILES(instruction) asm volatile(".irp i,0,1,2,3\n" instruction " %tmm6,%tmm7,%tmm\\i\n.endr")

template <class Step>
double tile_products(int depth, Step step) {
  constexpr int kSteps = 5'000'000, kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return 0;
  unsigned char config[64] = {1};
  for (int tile = 0; tile < 8; ++tile) {
    config[16 + 2 * tile] = 64;  // bytes in a row
    config[48 + tile] = 16;      // rows
  }
  return best_rate(4.0 * kSteps * 16 * 16 * depth, [&](int) {
    asm volatile("ldtilecfg %0" : : "m"(config));
    for (int i = 0; i < kSteps; ++i) step();
  });
}
#endif

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
#if defined(__AVX512BF16__)
  double floats = products(2, [] { TWELVE(ONTO_SUM("vdpbf16ps")); });
#else
  double floats = products(1, [] { TWELVE(ONTO_SUM("vfmadd231ps")); });
#endif
#if defined(__AVX512VNNI__)
  double int8 = products(4, [] { TWELVE(ONTO_SUM("vpdpbusd")); }), int4 = int8;
#else
  double int8 = products(2, [] { TWELVE("vpmaddwd " REG "15," REG "15," REG "14; vpaddd " REG "14," REG "\\i," REG "\\i"); });
  double int4 = 2 * int8;
#endif
#if defined(__AMX_TILE__)
  floats = std::max(floats, tile_products(32, [] { FOUR_TILES("tdpbf16ps"); }));
  int8 = int4 = std::max(int8, tile_products(64, [] { FOUR_TILES("tdpbsud"); }));
#endif
  std::printf("%g %g %g %g\n", bandwidth(), floats, int8, int4);
}
