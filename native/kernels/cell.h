// The gate activations and the cell update.
//
// Everything is built on exp, which saturates properly, and on exp - 1, which keeps tanh accurate near zero. Written as
// fractions over a common denominator, the five activations need three divisions.
#pragma once

namespace leanlstm {
namespace {

// N vectors that go through each operation together. An activation is a long chain of dependent operations, and the CPU
// overlaps chains only if they are interleaved in the code.
template <int N>
struct Abreast {
  Floats at[N];
};

template <int N, class Function>
LEANLSTM_INLINE Abreast<N> abreast(const Function& function) {
  Abreast<N> result;
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) result.at[n] = function(n);
  return result;
}

#define LEANLSTM_EACH(expression) abreast<N>([&](int n) __attribute__((always_inline)) { return expression; })

// Minimax fits of (2^r - 1) / r for |r| <= 1/2, highest power first. Both are good to 1e-7: the first relative to
// 2^r, the second to 2^r - 1.
constexpr float kSigmoidSeries[] = {0.00132646998f, 0.00967153391f, 0.05550734f, 0.240222418f, 0.693146977f};
constexpr float kTanhSeries[] = {0.000153964648f, 0.00133866867f, 0.00961825231f,
                                 0.0555036985f,   0.240226498f,   0.693147181f};

// e^(rate * x) + Constant, for x cut off at ±limit.
template <int Constant, int N, int Terms>
LEANLSTM_INLINE Abreast<N> exp_plus(Abreast<N> x, float rate, float limit, const float (&series)[Terms]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the nearest whole number, biased, in the low bits
  const Floats to_base_two = splat(rate * 1.44269504f);
  x = LEANLSTM_EACH(at_least(at_most(x.at[n], splat(limit)), splat(-limit)));
  const auto shifted = LEANLSTM_EACH(multiply_add(x.at[n], to_base_two, splat(kRounder)));
  const auto r = LEANLSTM_EACH(multiply_add(x.at[n], to_base_two, kRounder - shifted.at[n]));
  auto sum = LEANLSTM_EACH(multiply_add(r.at[n], splat(series[0]), splat(series[1])));
  LEANLSTM_UNROLLED(int term = 2; term < Terms; ++term) {
    sum = LEANLSTM_EACH(multiply_add(sum.at[n], r.at[n], splat(series[term])));
  }
  const auto power = LEANLSTM_EACH(Floats(Bits(shifted.at[n]) << 23));
  if constexpr (Constant < 0) {  // the subtraction comes first, while it is exact
    return LEANLSTM_EACH(multiply_add(power.at[n] * r.at[n], sum.at[n], power.at[n] + float(Constant)));
  } else {
    return LEANLSTM_EACH(multiply_add(power.at[n], multiply_add(sum.at[n], r.at[n], splat(1)), splat(Constant)));
  }
}

// The limits keep the product of two denominators finite, and lie far into saturation.
template <int N>
LEANLSTM_INLINE Abreast<N> sigmoid_denominator(Abreast<N> x) {
  return exp_plus<1>(x, -1, 68, kSigmoidSeries);
}

// tanh(x) sigmoid(gate)
template <int N>
LEANLSTM_INLINE Abreast<N> gated_tanh(Abreast<N> x, Abreast<N> gate) {
  const auto denominator = sigmoid_denominator(gate);
  const auto numerator = exp_plus<-1>(x, 2, 9.5f, kTanhSeries);
  return LEANLSTM_EACH(numerator.at[n] / ((numerator.at[n] + 2) * denominator.at[n]));
}

// Where the panels of a step lie. `apart` is the distance between a panel's gates.
struct Place {
  const float* gates;
  Index apart, state;
};

// The update is two passes, so that a vector's five activations do not all wait on one another.
template <int N>
LEANLSTM_INLINE void update_c(float* c, const Place* places) {
  const auto gate = [&](int index) __attribute__((always_inline)) {
    return LEANLSTM_EACH(load<Floats>(places[n].gates + index * places[n].apart));
  };
  const auto added = gated_tanh(gate(2), gate(0));
  const auto forget = sigmoid_denominator(gate(1));
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) {
    store(c + places[n].state, load<Floats>(c + places[n].state) / forget.at[n] + added.at[n]);
  }
}

template <int N>
LEANLSTM_INLINE void update_h(const float* c, float* h, const Place* places) {
  const auto result = gated_tanh(LEANLSTM_EACH(load<Floats>(c + places[n].state)),
                                 LEANLSTM_EACH(load<Floats>(places[n].gates + 3 * places[n].apart)));
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(h + places[n].state, result.at[n]);
}

void update(float* c, float* h, const Place* places, Index count) {
  constexpr int kWide = kLanes == 16 ? 4 : 2;  // as many as the registers hold
  Index at = 0;
  for (; at + kWide <= count; at += kWide) update_c<kWide>(c, places + at);
  for (; at + 2 <= count; at += 2) update_c<2>(c, places + at);
  if (at < count) update_c<1>(c, places + at);
  for (at = 0; at + kWide <= count; at += kWide) update_h<kWide>(c, h, places + at);
  for (; at + 2 <= count; at += 2) update_h<2>(c, h, places + at);
  if (at < count) update_h<1>(c, h, places + at);
}

void step(const CellStep& given) {
  const CellStep s = given;
  const Index first = s.first_panel * kLanes, end = lesser(s.end_panel * kLanes, s.hidden);
  Place places[32];
  Index count = 0;
  for (Index row = 0; row < s.rows; ++row) {
    if (s.live && !s.live[row]) continue;
    for (Index unit = first; unit < end; unit += kLanes) {
      places[count] = {s.gates + row * s.gates_stride + 4 * unit, lesser(kLanes, end - unit),
                       row * s.state_stride + unit};
      if (++count < Index(sizeof places / sizeof *places)) continue;
      update(s.c, s.h, places, count);
      count = 0;
    }
  }
  update(s.c, s.h, places, count);
}

}  // namespace
}  // namespace leanlstm
