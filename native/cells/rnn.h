// The plain RNN, whose new h is the activation of its one sum.
#pragma once

#include "cells/units.h"
#include "cells/variant.h"

namespace leanlstm {
namespace {

template <bool Relu>
struct Rnn {
  static constexpr int kGates = 1, kInputGates = 0, kPasses = 1;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    const auto sums = LEANLSTM_GATE(gates, 0);
    const auto result = Relu ? LEANLSTM_EACH(at_least(sums.at[n], Floats{})) : tanh_of(sums);
    LEANLSTM_STORE(h, result.at[n]);
  }
};

void update_rnn_variant(const Stretch& stretch) {
  Floats value[kVariantGroups];
  stretch.open(0, value, [&](Index at) { return stretch.own_sum(1, 0, at); });
  for (Index at = 0; at < stretch.count; ++at) store(stretch.step.h + stretch.state(at), stretch.real(at, value[at]));
}

constexpr CellKernels kRnnTanh{update_units<Rnn<false>>, step_variant<update_rnn_variant>, {}};
constexpr CellKernels kRnnRelu{update_units<Rnn<true>>, step_variant<update_rnn_variant>, {}};

}  // namespace
}  // namespace leanlstm
