// The GRU. Its gates are reset, update and candidate: r, z and n. The new h is n + z (h - n).
#pragma once

#include "cells/fast_activations.h"
#include "cells/narrow.h"
#include "cells/variant.h"

namespace leanlstm {
namespace {

// The denominator of r or of z. With fast activations it is r itself, or 1 - z.
template <bool Fast, int Gate, int N, class Places>
LEANLSTM_INLINE Abreast<N> gru_gate(const Places places) {
  const auto recurrent = LEANLSTM_GATE(gates, Gate), input = LEANLSTM_GATE(input_sums, Gate);
  const auto sum = LEANLSTM_EACH(recurrent.at[n] + input.at[n]);
  return Fast ? fast_sigmoid<Gate ? -1 : 1>(sum) : sigmoid_denominator(sum);
}

template <bool Fast>
LEANLSTM_INLINE Floats after_reset(Floats value, Floats reset) {
  return Fast ? value * reset : value / reset;
}

// From the sum of the candidate, and what `gru_gate` gave for z.
template <bool Fast, int N, class Places>
LEANLSTM_INLINE void gru_blend(const Places places, Abreast<N> sum, Abreast<N> update) {
  const auto candidate = Fast ? fast_tanh(sum) : tanh_of(sum), h = LEANLSTM_EACH(load<Floats>(places[n].old_h));
  LEANLSTM_STORE(h, Fast ? multiply_add(candidate.at[n] - h.at[n], update.at[n], h.at[n])
                         : candidate.at[n] + (h.at[n] - candidate.at[n]) / update.at[n]);
}

// r or z of a variant, whose recurrent sums have so many `gates`.
void open_gru_gate(const Stretch& stretch, Index gates, Index gate, Floats* out) {
  const float* inputs = row_of(stretch.step.input_sums, stretch.row);
  stretch.open(0, out, [&](Index at) { return stretch.own_sum(gates, gate, at) + stretch.sum(inputs, 3, gate, at); });
}

// `recurrent(at)` is the recurrent part of the candidate's sum.
template <class Recurrent>
void blend_gru_variant(const Stretch& stretch, const Floats* update, const Recurrent& recurrent) {
  const CellStep& s = stretch.step;
  Floats candidate[kVariantGroups];
  stretch.open(1, candidate,
               [&](Index at) { return stretch.sum(row_of(s.input_sums, stretch.row), 3, 2, at) + recurrent(at); });
  for (Index at = 0; at < stretch.count; ++at) {
    const Floats kept = update[at] * load<Floats>(s.old_h + stretch.state(at));
    store(s.h + stretch.state(at), stretch.real(at, multiply_add(1 - update[at], candidate[at], kept)));
  }
}

// The reset gate scales the candidate's recurrent sum. The first pass leaves the whole sum in c.
template <bool Fast>
struct GruUpdate {
  static constexpr int kGates = 3, kInputGates = 3, kPasses = 2;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    if constexpr (Pass == 0) {
      const auto reset = gru_gate<Fast, 0, N>(places), recurrent = LEANLSTM_GATE(gates, 2),
                 input = LEANLSTM_GATE(input_sums, 2);
      LEANLSTM_STORE(c, input.at[n] + after_reset<Fast>(recurrent.at[n], reset.at[n]));
    } else {
      gru_blend<Fast>(places, LEANLSTM_EACH(load<Floats>(places[n].c)), gru_gate<Fast, 1, N>(places));
    }
  }
};

struct Gru : GruUpdate<false> {
  static void update_variant(const Stretch& stretch) {
    Floats reset[kVariantGroups], update[kVariantGroups];
    open_gru_gate(stretch, kGates, 0, reset);
    open_gru_gate(stretch, kGates, 1, update);
    blend_gru_variant(stretch, update, [&](Index at) { return reset[at] * stretch.own_sum(kGates, 2, at); });
  }

  // The sums are the input's of n, both of r, both of z, and the recurrent one of n, which is kept as it is.
  static void activate(const float* sums, Index width, float* gates) {
    sigmoids<4>(sums + width, 2 * width, gates + width);
    for (Index at = 0; at < width; at += kLanes) {
      const Floats recurrent = load<Floats>(sums + 3 * width + at);
      store(gates + at, multiply_add(load<Floats>(gates + width + at), recurrent, load<Floats>(sums + at)));
      store(gates + 3 * width + at, recurrent);
    }
    tanhs<kAbreast>(gates, width, gates);
  }

  // The factors are the slopes of h by the four sums, and z.
  static void advance(const float* gates, Index width, float* c, float* h, float* factors) {
    for (Index at = 0; at < width; at += kLanes) {
      const Floats n = load<Floats>(gates + at), z = load<Floats>(gates + 2 * width + at);
      const Floats kept = z * (load<Floats>(c + at) - n);
      store(c + at, n + kept);
      store(h + at, n + kept);
      if (!factors) continue;
      const Floats r = load<Floats>(gates + width + at), slope = (1 - z) * multiply_add(-n, n, splat(1));
      store(factors + at, slope);
      store(factors + width + at, slope * r * (1 - r) * load<Floats>(gates + 3 * width + at));
      store(factors + 2 * width + at, kept * (1 - z));
      store(factors + 3 * width + at, slope * r);
      store(factors + 4 * width + at, z);
    }
  }

  static void retreat(float* factors, Index width, const float* dh, float* dc) {
    for (Index at = 0; at < width; at += kLanes) {
      float* own = factors + at;
      const Floats total = load<Floats>(dh + at) + load<Floats>(dc + at);
      store(dc + at, total * load<Floats>(own + 4 * width));
      LEANLSTM_UNROLLED(int sum = 0; sum < kSums; ++sum)
      store(own + sum * width, total * load<Floats>(own + sum * width));
    }
  }
};

// The reset gate scales h before the candidate's product. This first stage writes that as h, and keeps z in c.
template <bool Fast>
struct GruReset {
  static constexpr int kGates = 2, kInputGates = 3, kPasses = 1;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    const auto reset = gru_gate<Fast, 0, N>(places), update = gru_gate<Fast, 1, N>(places);
    LEANLSTM_STORE(h, after_reset<Fast>(load<Floats>(places[n].old_h), reset.at[n]));
    LEANLSTM_STORE(c, update.at[n]);
  }
};

template <bool Fast>
struct GruCandidate {
  static constexpr int kGates = 1, kInputGates = 3, kPasses = 1;

  template <int Pass, int N, class Places>
  static LEANLSTM_INLINE void pass(const Places places) {
    const auto recurrent = LEANLSTM_GATE(gates, 0), input = LEANLSTM_GATE(input_sums, 2);
    gru_blend<Fast>(places, LEANLSTM_EACH(recurrent.at[n] + input.at[n]), LEANLSTM_EACH(load<Floats>(places[n].c)));
  }
};

template <bool Fast>
void step_reset_first(const CellStep& s) {
  s.later ? update_units<GruCandidate<Fast>>(s) : update_units<GruReset<Fast>>(s);
}

void update_reset_first_variant(const Stretch& stretch) {
  const CellStep& s = stretch.step;
  Floats reset[kVariantGroups], update[kVariantGroups];
  if (s.later) {
    for (Index at = 0; at < stretch.count; ++at) update[at] = load<Floats>(s.c + stretch.state(at));
    return blend_gru_variant(stretch, update,
                             [&](Index at) { return stretch.own_sum(GruCandidate<false>::kGates, 0, at); });
  }
  open_gru_gate(stretch, GruReset<false>::kGates, 0, reset);
  open_gru_gate(stretch, GruReset<false>::kGates, 1, update);
  for (Index at = 0; at < stretch.count; ++at) {
    store(s.h + stretch.state(at), reset[at] * load<Floats>(s.old_h + stretch.state(at)));
    store(s.c + stretch.state(at), update[at]);
  }
}

constexpr CellKernels kGru{kUpdate<Gru>,
                           kUpdate<GruUpdate<true>>,
                           step_variant<Gru::update_variant>,
                           {5, Gru::activate, Gru::advance, Gru::retreat}};
constexpr CellKernels kGruResetFirst{{step_reset_first<false>, nullptr},
                                     {step_reset_first<true>, nullptr},
                                     step_variant<update_reset_first_variant>,
                                     {}};

}  // namespace
}  // namespace leanlstm
