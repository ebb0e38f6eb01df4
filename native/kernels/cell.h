// The gate activations and the cell update.
//
// A sigmoid is built on exp, which saturates properly, and tanh is a ratio of polynomials, which is accurate near zero.
// Written as fractions over a common denominator, the five activations need three divisions.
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

// Highest power first.
template <int N, int Terms>
LEANLSTM_INLINE Abreast<N> polynomial(Abreast<N> x, const float (&terms)[Terms]) {
  auto sum = LEANLSTM_EACH(multiply_add(x.at[n], splat(terms[0]), splat(terms[1])));
  LEANLSTM_UNROLLED(int term = 2; term < Terms; ++term) {
    sum = LEANLSTM_EACH(multiply_add(sum.at[n], x.at[n], splat(terms[term])));
  }
  return sum;
}

template <int N>
LEANLSTM_INLINE Abreast<N> clipped(Abreast<N> x, float limit) {
  return LEANLSTM_EACH(at_least(at_most(x.at[n], splat(limit)), splat(-limit)));
}

// 1 + e^-x. The limit keeps its product with tanh's denominator finite, and lies far into saturation.
template <int N>
LEANLSTM_INLINE Abreast<N> sigmoid_denominator(Abreast<N> x) {
  constexpr float kLimit = 68, kToBaseTwo = -1.44269504f;
#ifdef LEANLSTM_SCALES_BY_POWERS
  constexpr float kSeries[] = {0.0018671396f, 0.00901701022f, 0.0557999276f,
                               0.240164444f,  0.693151295f,   1};  // minimax for 2^r on [0, 1], to 1e-7
  const auto y = LEANLSTM_EACH(at_least(x.at[n], splat(-kLimit)) * kToBaseTwo);
  const auto sum = polynomial(LEANLSTM_EACH(above_floor(y.at[n])), kSeries);
  return LEANLSTM_EACH(times_two_to_floor(sum.at[n], y.at[n]) + 1);
#else
  // Minimax for 2^r on [-1/2, 1/2], to 1e-7.
  constexpr float kSeries[] = {0.00132646998f, 0.00967153391f, 0.05550734f, 0.240222418f, 0.693146977f, 1};
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the nearest whole number, biased, in the low bits
  x = clipped(x, kLimit);
  const auto shifted = LEANLSTM_EACH(multiply_add(x.at[n], splat(kToBaseTwo), splat(kRounder)));
  const auto sum =
      polynomial(LEANLSTM_EACH(multiply_add(x.at[n], splat(kToBaseTwo), kRounder - shifted.at[n])), kSeries);
  return LEANLSTM_EACH(multiply_add(Floats(Bits(shifted.at[n]) << 23), sum.at[n], splat(1)));
#endif
}

template <int N>
struct Fraction {
  Abreast<N> above, below;
};

template <int N>
LEANLSTM_INLINE Fraction<N> tanh_fraction(Abreast<N> x) {
  // Minimax for tanh(x) / x in x^2. In float32 it is good to 4e-7, and at the limit it is 1.
  constexpr float kAbove[] = {1.52923771e-08f, 2.19390695e-05f, 0.0035743101f, 0.13446793f, 1};
  constexpr float kBelow[] = {8.54766142e-07f, 0.000341571314f, 0.0261747912f, 0.467801213f, 1};
  x = clipped(x, 8.1f);
  const auto square = LEANLSTM_EACH(x.at[n] * x.at[n]);
  const auto above = polynomial(square, kAbove), below = polynomial(square, kBelow);
  return {LEANLSTM_EACH(x.at[n] * above.at[n]), below};
}

// tanh(x) sigmoid(gate)
template <int N>
LEANLSTM_INLINE Abreast<N> gated_tanh(Abreast<N> x, Abreast<N> gate) {
  const auto denominator = sigmoid_denominator(gate);
  const auto tanh = tanh_fraction(x);
  return LEANLSTM_EACH(tanh.above.at[n] / (tanh.below.at[n] * denominator.at[n]));
}

// Where a panel lies. `apart` is the distance between its gates.
struct Place {
  const float* gates;
  Index apart;
  float *c, *h;
};

// Whole panels that follow one another. Their places are constant offsets, which spares the arithmetic on addresses.
struct Run {
  Place first;

  LEANLSTM_INLINE Place operator[](Index n) const {
    return {first.gates + n * kGates * kLanes, kLanes, first.c + n * kLanes, first.h + n * kLanes};
  }
  LEANLSTM_INLINE Run operator+(Index n) const {
    const Place place = (*this)[n];
    return {{opaque(place.gates), kLanes, opaque(place.c), opaque(place.h)}};
  }
};

// The update is two passes, so that a vector's five activations do not all wait on one another.
template <int N, class Places>
LEANLSTM_INLINE void update_c(const Places places) {
  const auto gate = [&](int index) __attribute__((always_inline)) {
    return LEANLSTM_EACH(load<Floats>(places[n].gates + index * places[n].apart));
  };
  const auto forget = sigmoid_denominator(gate(1));
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(places[n].c, load<Floats>(places[n].c) / forget.at[n]);
  const auto added = gated_tanh(gate(2), gate(0));
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(places[n].c, load<Floats>(places[n].c) + added.at[n]);
}

template <int N, class Places>
LEANLSTM_INLINE void update_h(const Places places) {
  const auto result = gated_tanh(LEANLSTM_EACH(load<Floats>(places[n].c)),
                                 LEANLSTM_EACH(load<Floats>(places[n].gates + 3 * places[n].apart)));
  LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(places[n].h, result.at[n]);
}

constexpr int kAbreast = kLanes == 16 ? 4 : 2;  // as many as the registers hold

// The panels that `step` did not take as a run, gathered from all rows.
void update_scattered(const Place* places, Index count) {
  Index at = 0;
  for (; at + kAbreast <= count; at += kAbreast) update_c<kAbreast>(places + at);
  for (; at + 2 <= count; at += 2) update_c<2>(places + at);
  if (at < count) update_c<1>(places + at);
  for (at = 0; at + kAbreast <= count; at += kAbreast) update_h<kAbreast>(places + at);
  for (; at + 2 <= count; at += 2) update_h<2>(places + at);
  if (at < count) update_h<1>(places + at);
}

void step(const CellStep& given) {
  const CellStep s = given;
  const Index first = s.first_panel * kLanes, end = lesser(s.end_panel * kLanes, s.hidden);
  const Index in_run = (end - first) / (kAbreast * kLanes) * kAbreast;
  const auto place = [&](Index row, Index unit) {
    const Index state = row * s.state_stride + unit;
    return Place{s.gates + row * s.gates_stride + kGates * unit, lesser(kLanes, end - unit), s.c + state, s.h + state};
  };
  const auto takes_part = [&](Index row) { return !s.live || s.live[row]; };

  for (Index row = 0; row < s.rows; ++row) {
    for (Index at = 0; at < in_run && takes_part(row); at += kAbreast) update_c<kAbreast>(Run{place(row, first)} + at);
  }
  Place places[32];
  Index count = 0;
  for (Index row = 0; row < s.rows; ++row) {
    for (Index unit = first + in_run * kLanes; unit < end && takes_part(row); unit += kLanes) {
      places[count] = place(row, unit);
      if (++count < Index(sizeof places / sizeof *places)) continue;
      update_scattered(places, count);
      count = 0;
    }
  }
  if (count) update_scattered(places, count);
  for (Index row = 0; row < s.rows; ++row) {
    for (Index at = 0; at < in_run && takes_part(row); at += kAbreast) update_h<kAbreast>(Run{place(row, first)} + at);
  }
}

}  // namespace
}  // namespace leanlstm
