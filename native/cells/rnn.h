// The plain RNN, whose new h is the activation of its one sum.
#pragma once

#include "cells/fast_activations.h"
#include "cells/narrow.h"
#include "cells/variant.h"

namespace leanlstm {
namespace {

template <bool Relu, bool Fast = false>
struct Rnn {
  static constexpr int kGates = 1, kInputGates = 0, kPasses = 1;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    const auto sums = LEANLSTM_GATE(gates, 0);
    const auto result = Relu ? LEANLSTM_EACH(at_least(sums.at[n], Floats{})) : Fast ? fast_tanh(sums) : tanh_of(sums);
    LEANLSTM_STORE(h, result.at[n]);
  }
};

void update_rnn_variant(const Stretch& stretch) {
  Floats value[kVariantGroups];
  stretch.open(0, value, [&](Index at) { return stretch.own_sum(1, 0, at); });
  for (Index at = 0; at < stretch.count; ++at) store(stretch.step.h + stretch.state(at), stretch.real(at, value[at]));
}

constexpr CellKernels kRnnTanh{kUpdate<Rnn<false>>, kUpdate<Rnn<false, true>>, step_variant<update_rnn_variant>, {}};
constexpr CellKernels kRnnRelu{kUpdate<Rnn<true>>, kUpdate<Rnn<true>>, step_variant<update_rnn_variant>, {}};

}  // namespace
}  // namespace leanlstm
