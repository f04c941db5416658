// The vector type, and the few operations that differ between instruction sets. The kernels are written once on it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// The emulated build has the shapes and the rounding of the widest one, in plain code, so any machine can test them.
#if defined(TONNAGE_EMULATE)
#define TONNAGE_INLINE inline
#define UNROLL
#else
#define TONNAGE_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(__AVX512F__) && !defined(TONNAGE_EMULATE)
#define TONNAGE_AVX512
#elif defined(__AVX2__) && !defined(TONNAGE_EMULATE)
#define TONNAGE_AVX2
#endif

namespace TONNAGE_BUILD {

#if defined(TONNAGE_AVX512) || defined(TONNAGE_EMULATE)
constexpr int kLanes = 16;
#elif defined(TONNAGE_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
using BitVec = uint32_t __attribute__((vector_size(kLanes * 4)));
using ShortVec = uint16_t __attribute__((vector_size(kLanes * 4)));
using HalfVec = uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.4426950408889634f;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

template <class V = Vec>
TONNAGE_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
TONNAGE_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

TONNAGE_INLINE Vec splat(float value) { return value - Vec{}; }

// Loads up to kLanes values; the lanes from `count` on hold `fill`.
TONNAGE_INLINE Vec load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]] return load(from);
  Vec value = splat(fill);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

TONNAGE_INLINE void store_some(float* to, Vec value, int count) {
  if (count >= kLanes) [[likely]] return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Both return `b` where `a` is NaN.
TONNAGE_INLINE Vec max(Vec a, Vec b) {
#if defined(TONNAGE_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(TONNAGE_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

TONNAGE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// To the nearest integer, for values below 2^22 in size.
TONNAGE_INLINE Vec round(Vec value) { return value + 0x1.8p23f - 0x1.8p23f; }

// Each four lanes, in the order 0, 2, 1, 3.
TONNAGE_INLINE Vec evens_first(Vec value) {
  return [=]<int... Lanes>(std::integer_sequence<int, Lanes...>) {
    return __builtin_shufflevector(value, value, (Lanes / 4 * 4 + Lanes % 2 * 2 + Lanes / 2 % 2)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

template <class Combine>
TONNAGE_INLINE float reduce(Vec value, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  struct Quads {
    Quad part[kLanes / 4];
  };
  const Quads quads = std::bit_cast<Quads>(value);
  Quad all = quads.part[0];
  for (int i = 1; i < kLanes / 4; ++i) all = combine(all, quads.part[i]);
  return combine(combine(all[0], all[2]), combine(all[1], all[3]));
}

TONNAGE_INLINE float sum_of(Vec value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}

TONNAGE_INLINE float max_of(Vec value) {
  return reduce(value, [](auto a, auto b) { return a > b ? a : b; });
}

// 2^x to 2e-7, relative. Exactly 0 at and below -127, so masked scores weigh nothing; x is at most 127.
TONNAGE_INLINE Vec exp2(Vec x) {
  x = max(splat(-127), x);
  const Vec shifted = x + 0x1.8p23f;  // rounds x to an integer, held in the low bits
  const Vec f = x - (shifted - 0x1.8p23f);
  const Vec power = (Vec)(((BitVec)shifted + 127) << 23);
  const Vec fraction =
      1.0f + f * (0.69314698f + f * (0.24022242f + f * (0.05550734f + f * (0.00967151f + f * 0.00132647f))));
  return fraction * power;
}

TONNAGE_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(min(splat(126), x * -kLog2E))); }
TONNAGE_INLINE Vec tanh(Vec x) { return 2.0f * sigmoid(x + x) - 1.0f; }

// x times the normal distribution's mass below x. The tail is Abramowitz and Stegun's 7.1.26, good to 1e-7.
TONNAGE_INLINE Vec gelu(Vec x) {
  const Vec size = max(x, -x), t = 1.0f / (1.0f + 0.23164189f * size);
  const Vec series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  return max(x, Vec{}) - size * series * exp2(x * x * (-kLog2E / 2));
}

TONNAGE_INLINE Vec from_fp16(HalfVec halves) {
#if defined(TONNAGE_AVX512)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(TONNAGE_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  // Moves the bits into place, and lets a product fix the exponent's bias; that handles subnormals too.
  const BitVec bits = __builtin_convertvector(halves, BitVec);
  const BitVec nan_or_infinity = (BitVec)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Vec)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16 | nan_or_infinity) * 0x1p112f;
#endif
}

// kLanes signed bytes, widened.
TONNAGE_INLINE IntVec bytes_to_ints(const void* from) {
#if defined(TONNAGE_AVX512)
  return (IntVec)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(TONNAGE_AVX2)
  return (IntVec)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  using ByteVec = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<ByteVec>(from), IntVec);
#endif
}

TONNAGE_INLINE HalfVec bytes_to_halves(const void* from) {
#if defined(TONNAGE_AVX512)
  return (HalfVec)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(TONNAGE_AVX2)
  return (HalfVec)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(bytes_to_ints(from), HalfVec);
#endif
}

// Rounds to the nearest bf16, ties to even.
TONNAGE_INLINE HalfVec to_bf16(Vec value) {
#if defined(__AVX512BF16__)
  return (HalfVec)_mm512_cvtneps_pbh(value);
#else
  const BitVec bits = (BitVec)value;
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, HalfVec);
#endif
}

// A 32-bit lane holds a pair of bf16.
TONNAGE_INLINE Vec first_of_pair(BitVec pairs) { return (Vec)(pairs << 16); }
TONNAGE_INLINE Vec second_of_pair(BitVec pairs) { return (Vec)(pairs & 0xffff0000u); }

#if defined(__AVX512BF16__) || defined(TONNAGE_EMULATE)
constexpr bool kHasPairProduct = true;
#else
constexpr bool kHasPairProduct = false;
#endif

// The inner loops' sums fill the registers. Written as assembly, each sum stays in its own; left to itself, the
// compiler moves them about, regroups them, and ends up with some on the stack.
#define TONNAGE_IN_PLACE(code) asm(code " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define TONNAGE_IN_TWO_STEPS(multiply, add) \
  IntVec product;                           \
  asm(multiply " %3, %2, %1; " add " %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b))

#if defined(__AVX512VNNI__)
#define TONNAGE_VNNI ""
#elif defined(__AVXVNNI__)
#define TONNAGE_VNNI "%{vex%} "
#endif

// sum + a * b
TONNAGE_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(TONNAGE_AVX512) || defined(TONNAGE_AVX2)
  TONNAGE_IN_PLACE("vfmadd231ps");
#else
  sum += a * b;
#endif
  return sum;
}

// sum + the dot product of each lane's two pairs.
TONNAGE_INLINE Vec add_pair_product(Vec sum, BitVec a, BitVec b) {
#if defined(__AVX512BF16__)
  TONNAGE_IN_PLACE("vdpbf16ps");
#else
  sum += second_of_pair(a) * second_of_pair(b) + first_of_pair(a) * first_of_pair(b);
#endif
  return sum;
}

// kLanes integers that fit in T.
template <class T>
TONNAGE_INLINE void store_narrow(T* to, IntVec values) {
#if defined(TONNAGE_AVX2)
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  if constexpr (sizeof(T) == 2) store(to, shorts);
  else store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  store(to, __builtin_convertvector(values, Narrow));
#endif
}

// sum + the dot product of each lane's two signed 16-bit integers.
TONNAGE_INLINE IntVec add_short_products(IntVec sum, BitVec a, BitVec b) {
#if defined(TONNAGE_VNNI)
  TONNAGE_IN_PLACE(TONNAGE_VNNI "vpdpwssd");
#elif defined(TONNAGE_AVX512) || defined(TONNAGE_AVX2)
  TONNAGE_IN_TWO_STEPS("vpmaddwd", "vpaddd");
#else
  sum += ((IntVec)(a << 16) >> 16) * ((IntVec)(b << 16) >> 16) + ((IntVec)a >> 16) * ((IntVec)b >> 16);
#endif
  return sum;
}

// Adds the dot product of each lane's four nibbles in `a`, one to a byte, and four signed bytes in `b`. Without VNNI, a
// lane holds two 16-bit sums, which have room for eight such calls; nibble_total() gives the lane's sum either way.
TONNAGE_INLINE IntVec add_nibble_products(IntVec sum, BitVec a, BitVec b) {
#if defined(TONNAGE_VNNI)
  TONNAGE_IN_PLACE(TONNAGE_VNNI "vpdpbusd");
#elif defined(TONNAGE_AVX512) || defined(TONNAGE_AVX2)
  TONNAGE_IN_TWO_STEPS("vpmaddubsw", "vpaddw");
#else
  using Signed = int16_t __attribute__((vector_size(kLanes * 4)));
  const ShortVec low = (ShortVec)((Signed)((ShortVec)b << 8) >> 8), high = (ShortVec)((Signed)b >> 8);
  sum = (IntVec)((ShortVec)sum + ((ShortVec)a & 0xff) * low + ((ShortVec)a >> 8) * high);
#endif
  return sum;
}

TONNAGE_INLINE IntVec nibble_total(IntVec sum) {
#if defined(TONNAGE_VNNI)
  return sum;
#else
  return add_short_products(IntVec{}, (BitVec)sum, 0x00010001 - BitVec{});
#endif
}

// table[index] for each byte. `table` has its 16 entries in every 16 bytes.
TONNAGE_INLINE ShortVec look_up_bytes(ShortVec table, ShortVec indices) {
#if defined(TONNAGE_AVX512)
  return (ShortVec)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(TONNAGE_AVX2)
  return (ShortVec)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));
#if defined(__aarch64__) && !defined(__clang__)
  return (ShortVec)__builtin_shuffle((Bytes)table, (Bytes)indices);
#else
  Bytes found = (Bytes)indices;
  _Pragma("GCC unroll 1") for (int i = 0; i < kLanes * 4; ++i) found[i] = ((Bytes)table)[found[i]];
  return (ShortVec)found;
#endif
#endif
}

TONNAGE_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

// Also takes the line from other cores' caches. Processors before Broadwell skip the instruction.
TONNAGE_INLINE void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace TONNAGE_BUILD
