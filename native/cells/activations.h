// Sigmoid and tanh, on several vectors at once.
//
// A sigmoid is built on exp, which saturates properly, and tanh is a ratio of polynomials, which is accurate near zero.
// Both are given as fractions, so that a cell can put several over a common denominator.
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

// It keeps the product of a sigmoid's denominator and tanh's finite, and lies far into saturation.
constexpr float kSigmoidLimit = 68;
// Adding it leaves the nearest whole number, biased as an exponent is, in the low bits.
constexpr float kExponentRounder = 0x1.8p23f + 127;

// 1 + e^-x
template <int N>
LEANLSTM_INLINE Abreast<N> sigmoid_denominator(Abreast<N> x) {
  constexpr float kToBaseTwo = -1.44269504f;
#ifdef LEANLSTM_SCALES_BY_POWERS
  constexpr float kSeries[] = {0.0018671396f, 0.00901701022f, 0.0557999276f,
                               0.240164444f,  0.693151295f,   1};  // minimax for 2^r on [0, 1], to 1e-7
  const auto y = LEANLSTM_EACH(at_least(x.at[n], splat(-kSigmoidLimit)) * kToBaseTwo);
  const auto sum = polynomial(LEANLSTM_EACH(above_floor(y.at[n])), kSeries);
  return LEANLSTM_EACH(times_two_to_floor(sum.at[n], y.at[n]) + 1);
#else
  // Minimax for 2^r on [-1/2, 1/2], to 1e-7.
  constexpr float kSeries[] = {0.00132646998f, 0.00967153391f, 0.05550734f, 0.240222418f, 0.693146977f, 1};
  x = clipped(x, kSigmoidLimit);
  const auto shifted = LEANLSTM_EACH(multiply_add(x.at[n], splat(kToBaseTwo), splat(kExponentRounder)));
  const auto sum =
      polynomial(LEANLSTM_EACH(multiply_add(x.at[n], splat(kToBaseTwo), kExponentRounder - shifted.at[n])), kSeries);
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

template <int N>
LEANLSTM_INLINE Abreast<N> tanh_of(Abreast<N> x) {
  const auto tanh = tanh_fraction(x);
  return LEANLSTM_EACH(tanh.above.at[n] / tanh.below.at[n]);
}

constexpr int kAbreast = kLanes == 16 ? 4 : 2;  // as many as the registers hold

LEANLSTM_INLINE void store_first(float* to, Floats values, Index count) {
  if (count == kLanes) return store(to, values);
#ifdef LEANLSTM_MASKS_STORES
  store_masked(to, values, count);
#else
  LEANLSTM_UNROLLED(int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) to[lane] = values[lane];
  }
#endif
}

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
    store_abreast(to + at, tanh_of(load_abreast<N>(from + at)));
  }
  if constexpr (N > 1) tanhs<1>(from + at, count - at, to + at);
}

}  // namespace
}  // namespace leanlstm
