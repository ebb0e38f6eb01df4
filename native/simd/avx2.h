// AVX2 with FMA and F16C: sixteen registers of eight lanes. It is built with and without AVX-VNNI.
//
// LEANLSTM_VNNI_ENCODING is "vex" for that. "evex" is the same instruction as AVX-512 has it, so that a CPU with only
// that can test these kernels.
#pragma once

#include <immintrin.h>

namespace leanlstm {
namespace {
#ifdef LEANLSTM_VNNI_ENCODING
constexpr int kLanes = 8, kFloatRows = 3, kIntRows = 3;
#else
constexpr int kLanes = 8, kFloatRows = 3, kIntRows = 2;
#endif
constexpr int kNarrowGroups = 4;
}  // namespace
}  // namespace leanlstm

#include "simd/vectors.h"

namespace leanlstm {
namespace {

LEANLSTM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
LEANLSTM_INLINE Floats at_most(Floats x, Floats limit) { return _mm256_min_ps(limit, x); }  // NaN stays NaN
LEANLSTM_INLINE Floats at_least(Floats x, Floats limit) { return _mm256_max_ps(limit, x); }
LEANLSTM_INLINE Ints larger(Ints a, Ints b) { return Ints(_mm256_max_epi32(__m256i(a), __m256i(b))); }

// The instruction alone gives 11 bits, and other ones on each make of CPU.
LEANLSTM_INLINE Floats reciprocal(Floats x) {
  const Floats guess = _mm256_rcp_ps(x);
  return multiply_add(multiply_add(-x, guess, splat(1)), guess, guess);
}

// GCC would load a vector again for each row that uses it, and the loads then set the pace.
template <class Vector>
LEANLSTM_INLINE Vector in_register(Vector x) {
  asm("" : "+x"(x));
  return x;
}

LEANLSTM_INLINE Floats load_first(const float* from, Index count) {
  return _mm256_maskload_ps(from, __m256i(lane_numbers() < int(count)));
}

LEANLSTM_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
LEANLSTM_INLINE Ints to_nearest(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
LEANLSTM_INLINE __m128i lower(Ints x) { return _mm256_castsi256_si128(__m256i(x)); }
LEANLSTM_INLINE __m128i upper(Ints x) { return _mm256_extracti128_si256(__m256i(x), 1); }

LEANLSTM_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}

LEANLSTM_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(lower(x), upper(x));
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packus_epi16(shorts, shorts));
}

LEANLSTM_INLINE void store_shorts(void* to, Ints x) { store(to, _mm_packs_epi32(lower(x), upper(x))); }

#define LEANLSTM_PACKS_FOUR_VECTORS
LEANLSTM_INLINE Ints signed_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i first = _mm256_packs_epi32(__m256i(a), __m256i(b)), second = _mm256_packs_epi32(__m256i(c), __m256i(d));
  return Ints(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

LEANLSTM_INLINE std::int32_t largest_lane(Ints x) {
  __m128i four = _mm_max_epi32(lower(x), upper(x));
  four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
}

LEANLSTM_INLINE std::int32_t lane_sum(Ints x) {
  __m128i four = _mm_add_epi32(lower(x), upper(x));
  four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_add_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
}

LEANLSTM_INLINE float lane_sum(Floats x) {
  __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  four += _mm_movehl_ps(four, four);
  return four[0] + four[1];
}

LEANLSTM_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  const __m256 by_halves = _mm256_max_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
  return Floats(_mm256_permute4x64_pd(__m256d(by_halves), 0xd8));
}

LEANLSTM_INLINE Index keep_reaching(Floats x, float threshold, Index first, float* values, std::int32_t* numbers) {
  Index count = 0;
  for (unsigned left = _mm256_movemask_ps(Floats(x >= threshold)); left; left &= left - 1, ++count) {
    const int lane = __builtin_ctz(left);
    values[count] = x[lane];
    numbers[count] = first + lane;
  }
  return count;
}

using Quad = Ints;

LEANLSTM_INLINE Quad splat_quad(const void* from) { return load<std::int32_t>(from) + Ints{}; }

#ifdef LEANLSTM_VNNI_ENCODING
LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  asm("%{" LEANLSTM_NAME(LEANLSTM_VNNI_ENCODING) "%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(weights));
  return sums;
}
LEANLSTM_INLINE Ints add_pairs(Ints sums, Ints weights, Ints x) {
  asm("%{" LEANLSTM_NAME(LEANLSTM_VNNI_ENCODING) "%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(weights));
  return sums;
}
#else
LEANLSTM_INLINE Ints add_pairs(Ints sums, Ints weights, Ints x) {
  return in_register(Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(x), __m256i(weights)))));
}

// The byte multiply adds neighbouring products in 16 bits, which the format's limit on pairs of weights keeps them to.
LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(x), __m256i(weights));
  sums = Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  asm("" : "+x"(sums));  // or GCC regroups the sums of a tile and runs out of registers
  return sums;
}
#endif

// A group of int4 products fits 16 bits, so a lane holds it as two halves, and is widened only once.
#define LEANLSTM_SUMS_GROUPS_IN_SHORTS
LEANLSTM_INLINE Ints add_nibbles(Ints group, Ints nibbles, Quad x) {
  return in_register(Ints(_mm256_add_epi16(__m256i(group), _mm256_maddubs_epi16(__m256i(x), __m256i(nibbles)))));
}
LEANLSTM_INLINE Ints negated_group(Ints group) { return Ints(_mm256_sub_epi16(__m256i{}, __m256i(group))); }
LEANLSTM_INLINE Ints load_steps(const void* from) { return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
LEANLSTM_INLINE Ints add_group(Ints sums, Ints group, Ints steps) {
  return Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(group), __m256i(steps))));
}

}  // namespace
}  // namespace leanlstm
