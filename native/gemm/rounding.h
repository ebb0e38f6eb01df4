// Rounds a row of activations to int8, exactly as core/reference.py does.
#pragma once

#include "gemm/formats.h"

namespace leanlstm {
namespace {

constexpr float kInt8Limit = 127;
constexpr std::int32_t kSmallestPeakBits = (127 - 100) << 23;  // 2^-100

// A row of `whole` values, which fill vectors, and `left` further ones.
LEANLSTM_INLINE void round_values(const float* row, Index whole, Index left, std::uint8_t* levels, float* scale) {
  const Floats rest = left == kLanes ? load<Floats>(row + whole) : left ? load_first(row + whole, left) : Floats{};

  // Compared as integers, a NaN is larger than any number, so it reaches the scale and through it the result.
  Ints peaks = larger(Ints(rest) & 0x7fffffff, kSmallestPeakBits + Ints{});
  for (Index at = 0; at < whole; at += kLanes) peaks = larger(peaks, load<Ints>(row + at) & 0x7fffffff);
#ifdef LEANLSTM_SPREADS_LARGEST
  const Floats peak = Floats(largest_in_every_lane(peaks));
#else
  const Floats peak = Floats(largest_lane(peaks) + Ints{});
#endif
  const Floats inverse = kInt8Limit / peak;

  const auto emit = [&](Index at, Floats values) {
    store_bytes(levels + at, Ints(Bits(to_nearest(values * inverse)) + kInputOffset));
  };
  for (Index at = 0; at < whole; at += kLanes) emit(at, load<Floats>(row + at));
  if (left) emit(whole, rest);
  *scale = multiply_add(peak, splat(0), peak * (1 / kInt8Limit))[0];  // infinity becomes NaN too
}

void round_row(const float* row, Index count, std::uint8_t* levels, float* scale) {
  round_values(row, count / kLanes * kLanes, count % kLanes, levels, scale);
}

}  // namespace
}  // namespace leanlstm
