// The step of a cell with other activations, clipping, peepholes or coupled gates. It is apart from the plain step, so
// that the plain one pays nothing for it. Each activation runs over a few vectors at once, which spreads the cost of
// choosing it.
#pragma once

#include "kernels/cell.h"

namespace leanlstm {
namespace {

constexpr Index kVariantPanels = 8;

LEANLSTM_INLINE Floats size_of(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }
LEANLSTM_INLINE Floats within(Floats x, float low, float high) { return at_least(at_most(x, splat(high)), splat(low)); }
LEANLSTM_INLINE Floats one_plus_exp(Floats x) { return sigmoid_denominator<1>({{-x}}).at[0]; }

LEANLSTM_INLINE Floats tanh_of(Floats x) {
  const auto fraction = tanh_fraction<1>({{x}});
  return fraction.above.at[0] / fraction.below.at[0];
}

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

// `count` panels of one row, from the unit `first`.
void update_variant(const CellStep& s, const Variant& variant, Index row, Index first, Index count) {
  const float* gates = s.gates + row * s.gates_stride + kGates * first;
  float *c = s.c + row * s.state_stride + first, *h = s.h + row * s.state_stride + first;
  const Index units = s.hidden - first, padded = (s.hidden + kLanes - 1) / kLanes * kLanes;

  const auto open = [&](Index gate, const float* peepholes, const Activation& activation, Floats* out) {
    for (Index at = 0; at < count; ++at) {
      const Index unit = at * kLanes;
      Floats sum = load<Floats>(gates + kGates * unit + gate * lesser(kLanes, units - unit));
      if (peepholes) sum = multiply_add(load<Floats>(peepholes + unit), load<Floats>(c + unit), sum);
      out[at] = within(sum, -variant.clip, variant.clip);
    }
    apply_activation(activation, out, count);
  };
  const auto peepholes = [&](Index which) {
    return variant.peepholes ? variant.peepholes + which * padded + first : nullptr;
  };
  // An unbounded activation would let the lanes past the last unit grow without limit.
  const auto real = [&](Index at, Floats x) { return lane_numbers() < int(units - at * kLanes) ? x : Floats{}; };

  Floats input[kVariantPanels], forget[kVariantPanels], value[kVariantPanels], output[kVariantPanels];
  open(0, peepholes(0), variant.gates, input);
  if (!variant.coupled) open(1, peepholes(1), variant.gates, forget);
  open(2, nullptr, variant.candidate, value);
  for (Index at = 0; at < count; ++at) {
    const Floats kept = variant.coupled ? 1 - input[at] : forget[at];
    value[at] = real(at, multiply_add(kept, load<Floats>(c + at * kLanes), input[at] * value[at]));
    store(c + at * kLanes, value[at]);
  }
  open(3, peepholes(2), variant.gates, output);
  apply_activation(variant.cell, value, count);
  for (Index at = 0; at < count; ++at) store(h + at * kLanes, real(at, output[at] * value[at]));
}

void step_variant(const CellStep& s, const Variant& variant) {
  for (Index row = 0; row < s.rows; ++row) {
    if (s.live && !s.live[row]) continue;
    for (Index panel = s.first_panel; panel < s.end_panel; panel += kVariantPanels) {
      update_variant(s, variant, row, panel * kLanes, lesser(kVariantPanels, s.end_panel - panel));
    }
  }
}

}  // namespace
}  // namespace leanlstm
