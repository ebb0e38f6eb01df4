// The compact tape of training: a step's backward factors in little more than a byte each.
#pragma once

#include "gemm/rounding.h"

namespace leanlstm {
namespace {

// An error in the last factor, f, compounds along the sequence, and most where f is near 1. So 1 - f is kept as a float
// of 16 bits: five of exponent and eleven of fraction. Adding the least such value keeps zero in range.
constexpr float kLeastLeak = 0x1p-30f;
constexpr int kLeakShift = 12;
constexpr std::uint32_t kLeakBase = (127 - 30) << (23 - kLeakShift);

// A byte holds about the cube root of a factor's share of the row's largest. Evenly spaced levels would round away all
// the factors of a unit that remembers for long, which are tiny but add up over as many steps. Dividing a float's bits
// by three gives that root to a few percent, and multiplying them undoes it exactly.
constexpr std::int32_t kRootBias = (127 << 23) / 3 * 2, kSign = INT32_MIN;

float round_roots(const float* row, Index width, std::uint8_t* levels) {
  Ints peaks = kSmallestPeakBits + Ints{};  // as in `peak_of`, a NaN reaches the scale
  for (Index at = 0; at < width; at += kLanes) peaks = larger(peaks, load<Ints>(row + at) & ~kSign);
  const std::int32_t peak_bits = largest_lane(peaks);
  const float peak = load<float>(&peak_bits), inverse = 1 / peak;
  for (Index at = 0; at < width; at += kLanes) {
    const Ints share = Ints(load<Floats>(row + at) * inverse);
    const Ints root = __builtin_convertvector(to_floats(share & ~kSign) * (1.0f / 3), Ints) + kRootBias;
    store_bytes(levels + at, to_nearest(Floats(root | (share & kSign)) * kInt8Limit) + kLevelOffset);
  }
  return peak;
}

LEANLSTM_INLINE Floats cubed(Ints levels) {
  const Ints root = Ints(to_floats(levels) * (1 / kInt8Limit));
  return Floats((Ints(Bits((root & ~kSign) - kRootBias) * 3) | (root & kSign)) & (levels != 0));
}

void compress(const float* factors, Index count, Index width, std::uint8_t* bytes) {
  std::uint8_t* scales = bytes + (count + 1) * width;
  for (Index index = 0; index < count - 1; ++index, factors += width, bytes += width) {
    store(scales + 4 * index, round_roots(factors, width, bytes));
  }
  for (Index at = 0; at < width; at += kLanes) {
    const Bits leak = Bits((1 - load<Floats>(factors + at)) + kLeastLeak);
    const Ints code = Ints(((leak + (1 << (kLeakShift - 1))) >> kLeakShift) - kLeakBase);
    store_bytes(bytes + at, code & 255);
    store_bytes(bytes + width + at, code >> 8 & 255);
  }
}

void expand(const std::uint8_t* bytes, Index count, Index width, float* factors) {
  const std::uint8_t* scales = bytes + (count + 1) * width;
  for (Index index = 0; index < count - 1; ++index, factors += width, bytes += width) {
    const Floats scale = splat(load<float>(scales + 4 * index));
    for (Index at = 0; at < width; at += kLanes) {
      store(factors + at, cubed(load_bytes(bytes + at) - kLevelOffset) * scale);
    }
  }
  for (Index at = 0; at < width; at += kLanes) {
    const Bits code = Bits(load_bytes(bytes + at) | load_bytes(bytes + width + at) << 8);
    store(factors + at, 1 - Floats((code + kLeakBase) << kLeakShift));
  }
}

}  // namespace
}  // namespace leanlstm
