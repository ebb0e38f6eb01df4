// 64-bit Arm's NEON: thirty-two registers of four lanes. It is built with and without the dot-product extension.
#pragma once

#include <arm_neon.h>

namespace leanlstm {
namespace {
#ifdef __ARM_FEATURE_DOTPROD
constexpr int kLanes = 4, kFloatRows = 6, kIntRows = 6;
#else
constexpr int kLanes = 4, kFloatRows = 6, kIntRows = 4;  // the products need registers of their own
#endif
constexpr int kNarrowGroups = 4;
}  // namespace
}  // namespace leanlstm

#include "simd/vectors.h"

namespace leanlstm {
namespace {

LEANLSTM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// A NaN stays one, and a limit of NaN is none. NEON's own minimum and maximum treat their two sides alike.
LEANLSTM_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }
LEANLSTM_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
LEANLSTM_INLINE Ints larger(Ints a, Ints b) { return vmaxq_s32(a, b); }

LEANLSTM_INLINE Floats reciprocal(Floats x) {
  const Floats guess = vrecpeq_f32(x);
  return guess * Floats(vrecpsq_f32(x, guess));
}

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

LEANLSTM_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
LEANLSTM_INLINE Ints to_nearest(Floats x) { return vcvtnq_s32_f32(x); }

LEANLSTM_INLINE Ints load_bytes(const void* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from))))));
}

LEANLSTM_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

LEANLSTM_INLINE std::int32_t largest_lane(Ints x) { return vmaxvq_s32(x); }
LEANLSTM_INLINE std::int32_t lane_sum(Ints x) { return vaddvq_u32(Bits(x)); }
LEANLSTM_INLINE float lane_sum(Floats x) { return vaddvq_f32(x); }
LEANLSTM_INLINE Floats larger_of_pairs(Floats a, Floats b) { return vpmaxnmq_f32(a, b); }

LEANLSTM_INLINE Index keep_reaching(Floats x, float threshold, Index first, float* values, std::int32_t* numbers) {
  Index count = 0;
  LEANLSTM_UNROLLED(int lane = 0; lane < kLanes; ++lane) {
    values[count] = x[lane];
    numbers[count] = first + lane;
    count += x[lane] >= threshold;
  }
  return count;
}

LEANLSTM_INLINE void store_shorts(void* to, Ints x) { store(to, vmovn_s32(x)); }
LEANLSTM_INLINE Ints add_pairs(Ints sums, Ints weights, Ints x) {
  const int16x8_t a = vreinterpretq_s16_s32(weights), b = vreinterpretq_s16_s32(x);
  return vaddq_s32(sums, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

// Neither form multiplies unsigned by signed bytes, so activations stay signed.
#define LEANLSTM_MULTIPLIES_SIGNED_BYTES
using Quad = int8x16_t;

LEANLSTM_INLINE Quad splat_quad(const void* from) {
  return vreinterpretq_s8_s32(vdupq_n_s32(load<std::int32_t>(from)));
}

LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  const int8x16_t bytes = vreinterpretq_s8_s32(weights);
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sums, bytes, x);
#else
  // Two products fit 16 bits, since no weight is -128.
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(x)), vmull_high_s8(bytes, x)));
#endif
}

}  // namespace
}  // namespace leanlstm
