// The cell in training, a row and a step at a time.
#pragma once

#include "kernels/cell.h"
#include "kernels/rounding.h"

namespace leanlstm {
namespace {

template <int N>
LEANLSTM_INLINE Abreast<N> load_abreast(const float* from) {
  return LEANLSTM_EACH(load<Floats>(from + n * kLanes));
}

template <int N>
LEANLSTM_INLINE void store_abreast(float* to, Abreast<N> values) {
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(to + n * kLanes, values.at[n]);
}

template <int N>
void sigmoids(const float* from, Index count, float* to) {
  Index at = 0;
  for (; at + N * kLanes <= count; at += N * kLanes) {
    const auto denominator = sigmoid_denominator(load_abreast<N>(from + at));
    store_abreast(to + at, LEANLSTM_EACH(1 / denominator.at[n]));
  }
  if constexpr (N > 1) sigmoids<1>(from + at, count - at, to + at);
}

template <int N>
void tanhs(const float* from, Index count, float* to) {
  Index at = 0;
  for (; at + N * kLanes <= count; at += N * kLanes) {
    const auto tanh = tanh_fraction(load_abreast<N>(from + at));
    store_abreast(to + at, LEANLSTM_EACH(tanh.above.at[n] / tanh.below.at[n]));
  }
  if constexpr (N > 1) tanhs<1>(from + at, count - at, to + at);
}

void activate(const float* sums, Index width, float* gates) {
  sigmoids<4>(sums, 2 * width, gates);
  tanhs<kAbreast>(sums + 2 * width, width, gates + 2 * width);
  sigmoids<4>(sums + 3 * width, width, gates + 3 * width);
}

void advance(const float* gates, Index width, float* c, float* h, float* factors) {
  for (Index at = 0; at < width; at += kLanes) {
    const Floats i = load<Floats>(gates + at), f = load<Floats>(gates + width + at);
    const Floats g = load<Floats>(gates + 2 * width + at), kept = f * load<Floats>(c + at), added = i * g;
    store(c + at, kept + added);
    if (!factors) continue;
    store(factors + at, added * (1 - i));
    store(factors + width + at, kept * (1 - f));
    store(factors + 2 * width + at, multiply_add(-added, g, i));
    store(factors + 5 * width + at, f);
  }
  tanhs<kAbreast>(c, width, h);
  for (Index at = 0; at < width; at += kLanes) {
    const Floats o = load<Floats>(gates + 3 * width + at), s = load<Floats>(h + at), output = o * s;
    store(h + at, output);
    if (!factors) continue;
    store(factors + 3 * width + at, output * (1 - o));
    store(factors + 4 * width + at, multiply_add(-output, s, o));
  }
}

// An error in f compounds along the sequence, and most where f is near 1. So 1 - f is kept as a float of 16 bits: five
// of exponent and eleven of fraction. Adding the least such value keeps zero in range.
constexpr float kLeastLeak = 0x1p-30f;
constexpr int kLeakShift = 12;
constexpr std::uint32_t kLeakBase = (127 - 30) << (23 - kLeakShift);
constexpr Index kRoundedFactors = kBackwardFactors - 1;

// A byte holds about the cube root of a factor's share of the row's largest. Evenly spaced levels would round away all
// the factors of a unit that remembers for long, which are tiny but add up over as many steps. Dividing a float's bits
// by three gives that root to a few percent, and multiplying them undoes it exactly.
constexpr std::int32_t kRootBias = (127 << 23) / 3 * 2, kSign = INT32_MIN;

float round_roots(const float* row, Index width, std::uint8_t* levels) {
  Ints peaks = kSmallestPeakBits + Ints{};  // as in `round_row`, a NaN reaches the scale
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

void compress(const float* factors, Index width, std::uint8_t* bytes) {
  float scales[kRoundedFactors];
  for (Index index = 0; index < kRoundedFactors; ++index, factors += width, bytes += width) {
    scales[index] = round_roots(factors, width, bytes);
  }
  for (Index at = 0; at < width; at += kLanes) {
    const Bits leak = Bits((1 - load<Floats>(factors + at)) + kLeastLeak);
    const Ints code = Ints(((leak + (1 << (kLeakShift - 1))) >> kLeakShift) - kLeakBase);
    store_bytes(bytes + at, code & 255);
    store_bytes(bytes + width + at, code >> 8 & 255);
  }
  __builtin_memcpy(bytes + 2 * width, scales, sizeof scales);
}

void expand(const std::uint8_t* bytes, Index width, float* factors) {
  const std::uint8_t* scales = bytes + (kRoundedFactors + 2) * width;
  for (Index index = 0; index < kRoundedFactors; ++index, factors += width, bytes += width) {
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

void retreat(float* factors, Index width, const float* dh, float* dc) {
  for (Index at = 0; at < width; at += kLanes) {
    float* own = factors + at;
    const Floats from_h = load<Floats>(dh + at);
    const Floats total = multiply_add(from_h, load<Floats>(own + 4 * width), load<Floats>(dc + at));
    store(dc + at, total * load<Floats>(own + 5 * width));
    LEANLSTM_UNROLLED(int gate = 0; gate < kGates; ++gate) {
      store(own + gate * width, (gate == 3 ? from_h : total) * load<Floats>(own + gate * width));
    }
  }
}

}  // namespace
}  // namespace leanlstm
