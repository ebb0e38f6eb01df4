// The gate activations and the cell update.
//
// Everything is built on exp, which saturates properly, and on exp - 1, which keeps tanh accurate near zero. Written as
// fractions over a common denominator, the five activations need three divisions.
#pragma once

namespace leanlstm {
namespace {

// e^x = power * (1 + rest), with power a power of two. For |x| <= 87.
struct Exponential {
  Floats power, rest;
  LEANLSTM_INLINE Floats plus(float constant) const { return multiply_add(power, rest, power + constant); }
};

// Minimax fits of (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, highest power first. Both are good to about 1e-7: the first
// relative to e^r, the second to e^r - 1.
constexpr float kSigmoidSeries[] = {0.00831250772f, 0.0418902726f, 0.166671151f, 0.499992307f};
constexpr float kTanhSeries[] = {0.00138825181f, 0.00836653815f, 0.0416672004f, 0.166665435f, 0.499999982f};

template <int N>
LEANLSTM_INLINE Exponential exponential(Floats x, float limit, const float (&series)[N]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the nearest whole number, biased, in the low bits
  x = at_least(at_most(x, splat(limit)), splat(-limit));
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Floats r = multiply_add(shifted - kRounder, splat(-0.693147181f), x);
  Floats sum = splat(series[0]);
  LEANLSTM_UNROLLED(int term = 1; term < N; ++term) sum = multiply_add(sum, r, splat(series[term]));
  return {Floats(Bits(shifted) << 23), multiply_add(sum, r * r, r)};
}

// The limits keep the product of two denominators finite, and lie far into saturation.
LEANLSTM_INLINE Floats sigmoid_denominator(Floats x, float limit = 64) {
  return exponential(-x, limit, kSigmoidSeries).plus(1);
}

// tanh(x) / denominator
LEANLSTM_INLINE Floats tanh_over(Floats x, Floats denominator) {
  const Floats numerator = exponential(x + x, 20, kTanhSeries).plus(-1);
  return numerator / ((numerator + 2) * denominator);
}

// Two passes, since one would be a chain of dependent operations too long for the CPU to overlap with the next.
void step(const CellStep& given) {
  const CellStep s = given;
  const Index first = s.first_panel * kLanes, end = lesser(s.end_panel * kLanes, s.hidden);
  for (Index row = 0; row < s.rows; ++row) {
    if (s.live && !s.live[row]) continue;
    float* c = s.c + row * s.state_stride;
    for (Index unit = first; unit < end; unit += kLanes) {
      const float* gates = s.gates + row * s.gates_stride + 4 * unit;
      const Index apart = lesser(kLanes, end - unit);
      const Floats added = tanh_over(load<Floats>(gates + 2 * apart), sigmoid_denominator(load<Floats>(gates)));
      store(c + unit, load<Floats>(c + unit) / sigmoid_denominator(load<Floats>(gates + apart), 87) + added);
    }
  }
  for (Index row = 0; row < s.rows; ++row) {
    if (s.live && !s.live[row]) continue;
    for (Index unit = first; unit < end; unit += kLanes) {
      const Floats o = load<Floats>(s.gates + row * s.gates_stride + 4 * unit + 3 * lesser(kLanes, end - unit));
      const Index at = row * s.state_stride + unit;
      store(s.h + at, tanh_over(load<Floats>(s.c + at), sigmoid_denominator(o)));
    }
  }
}

}  // namespace
}  // namespace leanlstm
