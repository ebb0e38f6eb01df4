// Any CPU, and WebAssembly. At 8 and 16 lanes it takes the tile shapes and the layouts of AVX2 and AVX-512, so that a
// CPU without those can still test them.
#pragma once

#if defined(__wasm_simd128__)
#include <wasm_simd128.h>
#elif defined(__x86_64__) && LEANLSTM_LANES == 4
#include <emmintrin.h>
#define LEANLSTM_SSE2
#endif

namespace leanlstm {
namespace {
constexpr int kLanes = LEANLSTM_LANES;
constexpr int kFloatRows = kLanes == 16 ? 6 : kLanes == 8 ? 3 : 2;
constexpr int kIntRows = kLanes == 16 ? 6 : 2;
constexpr int kNarrowGroups = 0;
}  // namespace
}  // namespace leanlstm

#include "simd/vectors.h"

namespace leanlstm {
namespace {

using Halves = std::uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
using Shorts = std::int16_t __attribute__((vector_size(kLanes * 4)));
using ShortBits = std::uint16_t __attribute__((vector_size(kLanes * 4)));

LEANLSTM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
LEANLSTM_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }  // NaN stays NaN
LEANLSTM_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
LEANLSTM_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

LEANLSTM_INLINE Floats reciprocal(Floats x) { return 1 / x; }

template <class Vector>
LEANLSTM_INLINE Vector in_register(Vector x) {
  return x;
}

LEANLSTM_INLINE Floats load_first(const float* from, Index count) {
  Floats value{};
  LEANLSTM_UNROLLED(int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
}

#if LEANLSTM_LANES == 4
#define LEANLSTM_WIDENS_HALVES
#else
// For finite halves. The subnormal ones take their own route, since subnormal floats are flushed.
LEANLSTM_INLINE Floats load_halves(const void* from) {
  const Ints bits = __builtin_convertvector(load<Halves>(from), Ints), size = bits & 0x7fff;
  const Floats value = size < 0x400 ? to_floats(size) * 0x1p-24f : Floats((size << 13) + (112 << 23));
  return Floats(Bits(value) | Bits(bits & 0x8000) << 16);
}
#endif

LEANLSTM_INLINE Ints to_nearest(Floats x) { return Ints(Bits(x + 0x1.8p23f) - Bits(splat(0x1.8p23f))); }
LEANLSTM_INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }

#ifdef LEANLSTM_SSE2
LEANLSTM_INLINE __m128i as_shorts(Ints x) { return _mm_packs_epi32(__m128i(x), __m128i(x)); }
LEANLSTM_INLINE void store_shorts(void* to, Ints x) { store(to, as_shorts(x)[0]); }
LEANLSTM_INLINE void store_bytes(void* to, Ints x) { store(to, Ints(_mm_packus_epi16(as_shorts(x), as_shorts(x)))[0]); }
#else
LEANLSTM_INLINE void store_shorts(void* to, Ints x) { store(to, __builtin_convertvector(x, Halves)); }
LEANLSTM_INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, Bytes)); }
#endif

LEANLSTM_INLINE std::int32_t largest_lane(Ints x) {
  std::int32_t result = x[0];
  for (int lane = 1; lane < kLanes; ++lane) result = x[lane] > result ? x[lane] : result;
  return result;
}

LEANLSTM_INLINE std::int32_t lane_sum(Ints x) {
  std::uint32_t result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result += x[lane];
  return result;
}

LEANLSTM_INLINE float lane_sum(Floats x) {
  float result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result += x[lane];
  return result;
}

// The larger of each two neighbouring lanes, first those of `a` and then those of `b`.
LEANLSTM_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  Floats even{}, odd{};
  LEANLSTM_UNROLLED(int pair = 0; pair < kLanes / 2; ++pair) {
    even[pair] = a[2 * pair], even[kLanes / 2 + pair] = b[2 * pair];
    odd[pair] = a[2 * pair + 1], odd[kLanes / 2 + pair] = b[2 * pair + 1];
  }
  return at_least(even, odd);
}

// Lists the lanes that reach `threshold`, numbered from `first`, and counts them. It may write whole vectors.
LEANLSTM_INLINE Index keep_reaching(Floats x, float threshold, Index first, float* values, std::int32_t* numbers) {
  Index count = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    values[count] = x[lane];
    numbers[count] = first + lane;
    count += x[lane] >= threshold;
  }
  return count;
}

LEANLSTM_INLINE Ints add_pairs(Ints sums, Ints weights, Ints x) {
#if defined(__wasm_simd128__)
  return wasm_i32x4_add(sums, wasm_i32x4_dot_i16x8(weights, x));
#elif defined(LEANLSTM_SSE2)
  asm("paddd %1, %0" : "+x"(sums) : "x"(_mm_madd_epi16(__m128i(weights), __m128i(x))));  // or GCC regroups and spills
  return sums;
#else
  const auto low = [](Ints pairs) { return Ints(Bits(pairs) << 16) >> 16; };
  return Ints(Bits(sums) + Bits(low(weights) * low(x) + (weights >> 16) * (x >> 16)));
#endif
}

#ifndef LEANLSTM_HAS_OWN_DOT
// Four bytes a lane, widened to the 16 bits that every vector unit can multiply.
struct Quad {
  Shorts even, odd;
};

LEANLSTM_INLINE Quad splat_quad(const void* from) {
  const ShortBits bytes = ShortBits(load<std::uint32_t>(from) + Bits{});
  return {Shorts(bytes & 255), Shorts(bytes >> 8)};
}

#if defined(__wasm_simd128__)
#define LEANLSTM_WIDENS_BYTES
LEANLSTM_INLINE Ints add_dot(Ints sums, Quad weights, Quad x) {
  return add_pairs(add_pairs(sums, Ints(weights.even), Ints(x.even)), Ints(weights.odd), Ints(x.odd));
}
#else
LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  const Shorts even = Shorts(ShortBits(weights) << 8) >> 8, odd = Shorts(weights) >> 8;
#ifdef LEANLSTM_SSE2
  return add_pairs(add_pairs(sums, Ints(even), Ints(x.even)), Ints(odd), Ints(x.odd));
#else
  const Shorts pairs = even * x.even + odd * x.odd;
  return Ints(Bits(sums) + Bits((Ints(Bits(pairs) << 16) >> 16) + (Ints(pairs) >> 16)));
#endif
}
#endif
#endif

#ifdef LEANLSTM_SSE2
// As in avx2.h. It also spares a multiplication of 32 bits, which SSE2 lacks.
#define LEANLSTM_SUMS_GROUPS_IN_SHORTS
LEANLSTM_INLINE Ints add_nibbles(Ints group, Ints nibbles, Quad x) {
  const ShortBits both = ShortBits(nibbles);
  group = Ints(ShortBits(group) + (both & 255) * ShortBits(x.even) + (both >> 8) * ShortBits(x.odd));
  asm("" : "+x"(group));
  return group;
}
LEANLSTM_INLINE Ints negated_group(Ints group) { return Ints(-ShortBits(group)); }
LEANLSTM_INLINE Ints load_steps(const void* from) {
  const __m128i steps = _mm_cvtsi64_si128(load<std::int64_t>(from));
  return Ints(Shorts(_mm_unpacklo_epi8(steps, steps)) >> 8);
}
LEANLSTM_INLINE Ints add_group(Ints sums, Ints group, Ints steps) { return add_pairs(sums, group, steps); }
#endif

}  // namespace
}  // namespace leanlstm
