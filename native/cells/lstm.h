// The LSTM. Its gates are input, forget, candidate and output; its five activations need three divisions.
#pragma once

#include "cells/fast_activations.h"
#include "cells/narrow.h"
#include "cells/variant.h"

namespace leanlstm {
namespace {

// tanh(x) sigmoid(gate)
template <int N>
LEANLSTM_INLINE Abreast<N> gated_tanh(Abreast<N> x, Abreast<N> gate) {
  const auto denominator = sigmoid_denominator(gate);
  const auto tanh = tanh_fraction(x);
  return LEANLSTM_EACH(tanh.above.at[n] / (tanh.below.at[n] * denominator.at[n]));
}

struct Lstm {
  static constexpr int kGates = 4, kInputGates = 0, kPasses = 2;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    if constexpr (Pass == 0) {
      const auto forget = sigmoid_denominator(LEANLSTM_GATE(gates, 1));
      LEANLSTM_STORE(c, load<Floats>(places[n].c) / forget.at[n]);
      const auto added = gated_tanh(LEANLSTM_GATE(gates, 2), LEANLSTM_GATE(gates, 0));
      LEANLSTM_STORE(c, load<Floats>(places[n].c) + added.at[n]);
    } else {
      const auto result = gated_tanh(LEANLSTM_EACH(load<Floats>(places[n].c)), LEANLSTM_GATE(gates, 3));
      LEANLSTM_STORE(h, result.at[n]);
    }
  }

  static void update_variant(const Stretch& stretch) {
    const CellStep& s = stretch.step;
    const Variant& variant = stretch.variant;
    const auto c = [&](Index at) { return load<Floats>(s.c + stretch.state(at)); };
    const auto open = [&](Index gate, Index peephole, Floats* out) {
      const Index first = peephole * ((s.hidden + kLanes - 1) / kLanes * kLanes) + stretch.first;
      stretch.open(0, out, [&](Index at) {
        const Floats sum = stretch.own_sum(kGates, gate, at);
        return variant.peepholes ? multiply_add(load<Floats>(variant.peepholes + first + at * kLanes), c(at), sum)
                                 : sum;
      });
    };
    Floats input[kVariantGroups], forget[kVariantGroups], value[kVariantGroups], output[kVariantGroups];
    open(0, 0, input);
    if (!variant.coupled) open(1, 1, forget);
    stretch.open(1, value, [&](Index at) { return stretch.own_sum(kGates, 2, at); });
    for (Index at = 0; at < stretch.count; ++at) {
      const Floats kept = variant.coupled ? 1 - input[at] : forget[at];
      value[at] = stretch.real(at, multiply_add(kept, c(at), input[at] * value[at]));
      store(s.c + stretch.state(at), value[at]);
    }
    open(3, 2, output);
    apply_activation(variant.activations[2], value, stretch.count);
    for (Index at = 0; at < stretch.count; ++at)
      store(s.h + stretch.state(at), stretch.real(at, output[at] * value[at]));
  }

  static void activate(const float* sums, Index width, float* gates) {
    sigmoids<4>(sums, 2 * width, gates);
    tanhs<kAbreast>(sums + 2 * width, width, gates + 2 * width);
    sigmoids<4>(sums + 3 * width, width, gates + 3 * width);
  }

  // With s = tanh(c), the factors are g i (1 - i), c_before f (1 - f), i (1 - g g), s o (1 - o), o (1 - s s) and f.
  static void advance(const float* gates, Index width, float* c, float* h, float* factors) {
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

  static void retreat(float* factors, Index width, const float* dh, float* dc) {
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
};

struct FastLstm {
  static constexpr int kGates = 4, kInputGates = 0, kPasses = 2;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    const auto c = LEANLSTM_EACH(load<Floats>(places[n].c));
    if constexpr (Pass == 0) {
      const auto lost = fast_sigmoid<-1>(LEANLSTM_GATE(gates, 1));
      const auto kept = LEANLSTM_EACH(multiply_add(-c.at[n], lost.at[n], c.at[n]));
      const auto input = fast_denominator<-1>(LEANLSTM_GATE(gates, 0));
      const auto added = fast_tanh_fraction(LEANLSTM_GATE(gates, 2));
      LEANLSTM_STORE(c, multiply_add(added.above.at[n], reciprocal(added.below.at[n] * input.at[n]), kept.at[n]));
    } else {
      const auto output = fast_denominator<-1>(LEANLSTM_GATE(gates, 3));
      const auto tanh = fast_tanh_fraction(c);
      LEANLSTM_STORE(h, tanh.above.at[n] * reciprocal(tanh.below.at[n] * output.at[n]));
    }
  }
};

constexpr CellKernels kLstm{kUpdate<Lstm>,
                            kUpdate<FastLstm>,
                            step_variant<Lstm::update_variant>,
                            {6, Lstm::activate, Lstm::advance, Lstm::retreat}};

}  // namespace
}  // namespace leanlstm
