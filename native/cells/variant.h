// The other activations that a variant of a cell may have. Its step is apart from the plain one, so that the plain one
// pays nothing for it. Each activation runs over a few vectors at once, which spreads the cost of choosing it.
#pragma once

#include "cells/activations.h"

namespace leanlstm {
namespace {

constexpr Index kVariantGroups = 8;

LEANLSTM_INLINE Floats size_of(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }
LEANLSTM_INLINE Floats within(Floats x, float low, float high) { return at_least(at_most(x, splat(high)), splat(low)); }
LEANLSTM_INLINE Floats one_plus_exp(Floats x) { return sigmoid_denominator<1>({{-x}}).at[0]; }

LEANLSTM_INLINE Floats tanh_of(Floats x) { return tanh_of<1>({{x}}).at[0]; }

// For x from 1 to 2, by the series of 2 artanh((x - 1) / (x + 1)).
LEANLSTM_INLINE Floats logarithm(Floats x) {
  constexpr float kSeries[] = {2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
  const Floats ratio = (x - 1) / (x + 1);
  return ratio * polynomial<1>({{ratio * ratio}}, kSeries).at[0];
}

// In place. Every comparison is so turned that a NaN stays one.
void apply_activation(const Activation& activation, Floats* values, Index count) {
  const float alpha = activation.alpha, beta = activation.beta;
  const auto each = [&](const auto& function) __attribute__((always_inline)) {
    for (Index at = 0; at < count; ++at) values[at] = function(values[at]);
  };
  switch (activation.curve) {
    case Curve::sigmoid:
      return each([](Floats x) { return 1 / one_plus_exp(-x); });
    case Curve::tanh:
      return each([](Floats x) { return tanh_of(x); });
    case Curve::relu:
      return each([](Floats x) { return at_least(x, Floats{}); });
    case Curve::affine:
      return each([=](Floats x) { return x * alpha + beta; });
    case Curve::leakyrelu:
      return each([=](Floats x) { return x < 0 ? x * alpha : x; });
    case Curve::thresholdedrelu:
      return each([=](Floats x) { return x <= alpha ? Floats{} : x; });
    case Curve::scaledtanh:
      return each([=](Floats x) { return tanh_of(x * beta) * alpha; });
    case Curve::hardsigmoid:
      return each([=](Floats x) { return within(x * alpha + beta, 0, 1); });
    case Curve::elu:
      return each([=](Floats x) { return x < 0 ? (one_plus_exp(x) - 2) * alpha : x; });
    case Curve::softsign:
      return each([](Floats x) { return x / (size_of(x) + 1); });
    case Curve::softplus:
      return each([](Floats x) { return at_least(x, Floats{}) + logarithm(one_plus_exp(-size_of(x))); });
  }
}

// Some groups of one row, from the unit `first`.
struct Stretch {
  const CellStep& step;
  const Variant& variant;
  Index row, first, count;

  Index state(Index at) const { return row * step.state_stride + first + at * kLanes; }

  // One gate's sums, among those of so many `gates` in a row.
  Floats sum(const float* sums, Index gates, Index gate, Index at) const {
    const Index unit = first + at * kLanes;
    return load<Floats>(sums + gates * unit + gate * lesser(kLanes, step.hidden - unit));
  }
  Floats own_sum(Index gates, Index gate, Index at) const {
    return sum(step.gates + row * step.gates_stride, gates, gate, at);
  }

  // Writes the activation of `total(at)`, clipped, for each group.
  template <class Total>
  void open(Index activation, Floats* out, const Total& total) const {
    for (Index at = 0; at < count; ++at) out[at] = within(total(at), -variant.clip, variant.clip);
    apply_activation(variant.activations[activation], out, count);
  }

  // An unbounded activation would let the lanes past the last unit grow without limit.
  Floats real(Index at, Floats x) const {
    return lane_numbers() < int(step.hidden - first - at * kLanes) ? x : Floats{};
  }
};

template <void (*update)(const Stretch&)>
void step_variant(const CellStep& s, const Variant& variant) {
  for (Index row = 0; row < s.rows; ++row) {
    if (s.live && !s.live[row]) continue;
    for (Index group = s.first_group; group < s.end_group; group += kVariantGroups) {
      update({s, variant, row, group * kLanes, lesser(kVariantGroups, s.end_group - group)});
    }
  }
}

}  // namespace
}  // namespace leanlstm
