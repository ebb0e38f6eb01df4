// AVX-512, with or without VNNI: thirty-two registers of sixteen lanes.
#pragma once

// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace leanlstm {
namespace {
constexpr int kLanes = 16, kFloatRows = 6, kIntRows = 6;
constexpr int kNarrowGroups = 4;
}  // namespace
}  // namespace leanlstm

#include "simd/vectors.h"

namespace leanlstm {
namespace {

LEANLSTM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
LEANLSTM_INLINE Floats at_most(Floats x, Floats limit) { return _mm512_min_ps(limit, x); }  // NaN stays NaN
LEANLSTM_INLINE Floats at_least(Floats x, Floats limit) { return _mm512_max_ps(limit, x); }
LEANLSTM_INLINE Ints larger(Ints a, Ints b) { return Ints(_mm512_max_epi32(__m512i(a), __m512i(b))); }

LEANLSTM_INLINE Floats reciprocal(Floats x) { return _mm512_rcp14_ps(x); }  // to 14 bits or more, everywhere

// These two make a shorter exp. They take any float: the fraction of an infinity is 0.
#define LEANLSTM_SCALES_BY_POWERS
LEANLSTM_INLINE Floats above_floor(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
LEANLSTM_INLINE Floats times_two_to_floor(Floats x, Floats power) { return _mm512_scalef_ps(x, power); }

template <class Vector>
LEANLSTM_INLINE Vector in_register(Vector x) {
  return x;
}

LEANLSTM_INLINE Floats load_first(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
}

#define LEANLSTM_LOADS_HALF_VECTORS
LEANLSTM_INLINE Floats load_half_vector(const float* from) { return _mm512_zextps256_ps512(_mm256_loadu_ps(from)); }

#define LEANLSTM_MASKS_STORES
LEANLSTM_INLINE void store_masked(float* to, Floats values, Index count) {
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), values);
}

LEANLSTM_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
LEANLSTM_INLINE Ints to_nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
LEANLSTM_INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
LEANLSTM_INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }
LEANLSTM_INLINE void store_shorts(void* to, Ints x) { store(to, _mm512_cvtepi32_epi16(__m512i(x))); }
LEANLSTM_INLINE std::int32_t largest_lane(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }

// The same in every lane, which spares a narrow layer's step the way through a scalar register and back.
#define LEANLSTM_SPREADS_LARGEST
LEANLSTM_INLINE Ints largest_in_every_lane(Ints x) {
  x = larger(x, Ints(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0x4e)));
  x = larger(x, Ints(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0xb1)));
  x = larger(x, Ints(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_BADC)));
  return larger(x, Ints(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_CDAB)));
}

LEANLSTM_INLINE float lane_sum(Floats x) { return _mm512_reduce_add_ps(x); }

// A hash's sum wraps, and GCC's own reduction adds signed integers, which must not.
LEANLSTM_INLINE std::int32_t lane_sum(Ints x) {
  const __m256i eight = _mm256_add_epi32(_mm512_castsi512_si256(__m512i(x)), _mm512_extracti64x4_epi64(__m512i(x), 1));
  __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_add_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
}

LEANLSTM_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  const Ints even = lane_numbers() * 2;
  return _mm512_max_ps(_mm512_permutex2var_ps(a, __m512i(even), b), _mm512_permutex2var_ps(a, __m512i(even + 1), b));
}

LEANLSTM_INLINE Index keep_reaching(Floats x, float threshold, Index first, float* values, std::int32_t* numbers) {
  const __mmask16 kept = _mm512_cmp_ps_mask(x, splat(threshold), _CMP_GE_OQ);
  store(values, _mm512_maskz_compress_ps(kept, x));
  store(numbers, _mm512_maskz_compress_epi32(kept, __m512i(lane_numbers() + int(first))));
  return __builtin_popcount(kept);
}

using Quad = Ints;

LEANLSTM_INLINE Quad splat_quad(const void* from) { return load<std::int32_t>(from) + Ints{}; }

#ifdef __AVX512VNNI__
// Not the intrinsic, around which GCC 12 copies every accumulator to another register and back.
LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
  return sums;
}
LEANLSTM_INLINE Ints add_pairs(Ints sums, Ints weights, Ints x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(weights));
  return sums;
}
#else
// The integer products of avx2.h, which gives the reasons, at twice the width.
LEANLSTM_INLINE Ints add_pairs(Ints sums, Ints weights, Ints x) {
  sums = Ints(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(x), __m512i(weights))));
  asm("" : "+v"(sums));
  return sums;
}

LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(x), __m512i(weights));
  sums = Ints(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
  asm("" : "+v"(sums));
  return sums;
}

#define LEANLSTM_SUMS_GROUPS_IN_SHORTS
LEANLSTM_INLINE Ints add_nibbles(Ints group, Ints nibbles, Quad x) {
  group = Ints(_mm512_add_epi16(__m512i(group), _mm512_maddubs_epi16(__m512i(x), __m512i(nibbles))));
  asm("" : "+v"(group));
  return group;
}
LEANLSTM_INLINE Ints negated_group(Ints group) { return Ints(_mm512_sub_epi16(__m512i{}, __m512i(group))); }
LEANLSTM_INLINE Ints load_steps(const void* from) { return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
LEANLSTM_INLINE Ints add_group(Ints sums, Ints group, Ints steps) {
  return Ints(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(group), __m512i(steps))));
}
#endif

}  // namespace
}  // namespace leanlstm
