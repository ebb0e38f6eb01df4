// Rounds a row of activations to integers, exactly as core/reference.py does.
#pragma once

#include "gemm/formats.h"

namespace leanlstm {
namespace {

constexpr float kInt8Limit = 127, kFineLimit = 2047;
constexpr std::int32_t kSmallestPeakBits = (127 - 100) << 23;  // 2^-100

// These take a row of `whole` values, which fill vectors, and `left` further ones.
LEANLSTM_INLINE Floats rest_of(const float* row, Index whole, Index left) {
  return left == kLanes ? load<Floats>(row + whole) : left ? load_first(row + whole, left) : Floats{};
}

// Compared as integers, a NaN is larger than any number, so it reaches the scale and through it the result.
LEANLSTM_INLINE Floats peak_of(const float* row, Index whole, Index left) {
  const auto size = [&](Index at) { return load<Ints>(row + at) & 0x7fffffff; };
  Ints peaks = larger(Ints(rest_of(row, whole, left)) & 0x7fffffff, kSmallestPeakBits + Ints{});
  Index at = 0;
  for (; at + 4 * kLanes <= whole; at += 4 * kLanes) {
    peaks = larger(peaks,
                   larger(larger(size(at), size(at + kLanes)), larger(size(at + 2 * kLanes), size(at + 3 * kLanes))));
  }
  for (; at < whole; at += kLanes) peaks = larger(peaks, size(at));
#ifdef LEANLSTM_SPREADS_LARGEST
  return Floats(largest_in_every_lane(peaks));
#else
  return Floats(largest_lane(peaks) + Ints{});
#endif
}

LEANLSTM_INLINE void round_to(Floats peak, const float* row, Index whole, Index left, std::uint8_t* levels,
                              float* scale) {
  const Floats inverse = kInt8Limit / peak;
  const auto emit = [&](Index at, Floats values) {
    store_bytes(levels + at, Ints(Bits(to_nearest(values * inverse)) + kInputOffset));
  };
  Index at = 0;
#ifdef LEANLSTM_PACKS_FOUR_VECTORS
  const auto level = [&](Index v) { return to_nearest(load<Floats>(row + at + v * kLanes) * inverse); };
  for (; at + 4 * kLanes <= whole; at += 4 * kLanes) {
    store(levels + at, signed_bytes(level(0), level(1), level(2), level(3)) ^ std::int32_t(0x01010101u * kInputOffset));
  }
#endif
  for (; at < whole; at += kLanes) emit(at, load<Floats>(row + at));
  if (left) emit(whole, rest_of(row, whole, left));
  *scale = multiply_add(peak, splat(0), peak * (1 / kInt8Limit))[0];  // infinity becomes NaN too
}

LEANLSTM_INLINE void round_finely_to(Floats peak, const float* row, Index whole, Index left, std::uint8_t* levels,
                                     float* scale) {
  const Floats inverse = kFineLimit / peak;
  for (Index at = 0; at < whole; at += kLanes)
    store_shorts(levels + 2 * at, to_nearest(load<Floats>(row + at) * inverse));
  if (left) store_shorts(levels + 2 * whole, to_nearest(rest_of(row, whole, left) * inverse));
  *scale = multiply_add(peak, splat(0), peak * (1 / kFineLimit))[0];
}

LEANLSTM_INLINE void round_values(const float* row, Index whole, Index left, std::uint8_t* levels, float* scale) {
  round_to(peak_of(row, whole, left), row, whole, left, levels, scale);
}

// The peaks of a few rows come first, as a short row would wait for its own.
template <decltype(round_to) round>
void round_rows(const RowMajor& given, Index count, std::uint8_t* levels, Index levels_stride, float* scales) {
  constexpr Index kRows = 6;
  const auto [values, inputs, stride] = given;
  const Index whole = inputs / kLanes * kLanes, left = inputs % kLanes;
  if (count == 1) return round(peak_of(values, whole, left), values, whole, left, levels, scales);
  for (Index first = 0; first < count; first += kRows) {
    const Index end = lesser(count, first + kRows);
    for (Index row = first; row < end; ++row) scales[row] = peak_of(values + row * stride, whole, left)[0];
    for (Index row = first; row < end; ++row) {
      round(splat(scales[row]), values + row * stride, whole, left, levels + row * levels_stride, scales + row);
    }
  }
}

}  // namespace
}  // namespace leanlstm
