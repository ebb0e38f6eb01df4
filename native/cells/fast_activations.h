// Sigmoid and tanh to about 1e-4, with shorter polynomials and a reciprocal in place of each division.
//
// A gate that keeps a state is computed as what it takes away, sigmoid(-x). That has a small relative error, so a gate
// near 1 keeps its memory for as long as the exact one does.
#pragma once

#include "cells/activations.h"

namespace leanlstm {
namespace {

// 1 + e^(Sign x). The minimax cubic for 2^r is split at its real root, so that its two factors are worked out at once.
template <int Sign, int N>
LEANLSTM_INLINE Abreast<N> fast_denominator(Abreast<N> x) {
  constexpr float kToBaseTwo = Sign * 1.44269504f;
#ifdef LEANLSTM_SCALES_BY_POWERS
  constexpr float kRoot = 1.83833946f, kRest[] = {0.0780246861f, 0.0826314835f, 0.543928527f};  // on [0, 1]
  const auto y = LEANLSTM_EACH(x.at[n] * kToBaseTwo);
  const auto r = LEANLSTM_EACH(above_floor(y.at[n]));
  const auto scaled = LEANLSTM_EACH(times_two_to_floor(r.at[n] + kRoot, y.at[n]));
#else
  constexpr float kRoot = 2.33833946f, kRest[] = {0.0551717846f, 0.113601067f, 0.427623137f};  // on [-1/2, 1/2]
  x = clipped(x, kSigmoidLimit);
  const auto shifted = LEANLSTM_EACH(multiply_add(x.at[n], splat(kToBaseTwo), splat(kExponentRounder)));
  const auto r = LEANLSTM_EACH(multiply_add(x.at[n], splat(kToBaseTwo), kExponentRounder - shifted.at[n]));
  const auto scaled = LEANLSTM_EACH((r.at[n] + kRoot) * Floats(Bits(shifted.at[n]) << 23));
#endif
  const auto rest = polynomial(r, kRest);
  return LEANLSTM_EACH(multiply_add(scaled.at[n], rest.at[n], splat(1)));
}

// sigmoid(Sign x)
template <int Sign, int N>
LEANLSTM_INLINE Abreast<N> fast_sigmoid(Abreast<N> x) {
  const auto denominator = fast_denominator<-Sign>(x);
  return LEANLSTM_EACH(reciprocal(denominator.at[n]));
}

// Minimax, and 1 at the limit. The square is clipped apart from x, which takes one step off the longest chain.
template <int N>
LEANLSTM_INLINE Fraction<N> fast_tanh_fraction(Abreast<N> x) {
  constexpr float kLimit = 5, kAbove[] = {0.0539666546f, 7.79357806f, 74.4440061f};
  const auto square = LEANLSTM_EACH(at_most(x.at[n] * x.at[n], splat(kLimit * kLimit)));
  const auto above = polynomial(square, kAbove), inside = clipped(x, kLimit);
  return {LEANLSTM_EACH(inside.at[n] * above.at[n]),
          LEANLSTM_EACH(multiply_add(square.at[n] + 32.6255838f, square.at[n], splat(74.4234941f)))};
}

template <int N>
LEANLSTM_INLINE Abreast<N> fast_tanh(Abreast<N> x) {
  const auto tanh = fast_tanh_fraction(x);
  return LEANLSTM_EACH(tanh.above.at[n] * reciprocal(tanh.below.at[n]));
}

}  // namespace
}  // namespace leanlstm
