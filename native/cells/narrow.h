// Takes one row of a narrow layer through many steps in one call.
//
// Such a step is bound by its latency, and the executor's bookkeeping would take longer than its arithmetic. That
// arithmetic is the general path's own, so a row gets the same bits either way.
#pragma once

#include "cells/units.h"
#include "gemm/rounding.h"

namespace leanlstm {
namespace {

// The gates of a last group, which lie `apart`, each in a vector of its own.
template <int Gates>
LEANLSTM_INLINE Abreast<Gates> gates_apart(const float* from, Index apart) {
  constexpr int N = Gates;
#ifdef LEANLSTM_LOADS_HALF_VECTORS
  // A load that spans two fresh stores must wait until both have reached the cache.
  if (apart == kLanes / 2) return LEANLSTM_EACH(load_half_vector(from + n * kLanes / 2));
#endif
  return LEANLSTM_EACH(load<Floats>(from + n * apart));
}

// Groups that follow one another, but for the sums of the `Last`.
template <class Update, int Last>
struct Row {
  Run<Update> run;
  const float *last_gates, *last_input_sums;

  LEANLSTM_INLINE PlaceOf<Update> operator[](Index n) const {
    PlaceOf<Update> at = run[n];
    if (n == Last) at.gates = last_gates;
    if constexpr (Update::kInputGates > 0) at.input_sums = n == Last ? last_input_sums : at.input_sums;
    return at;
  }
};

template <class Update, int Groups, int Pass = 0, int First = 0>
LEANLSTM_INLINE void update_row(const Run<Update> run, const float* last_gates, const float* last_input_sums) {
  constexpr int kNow = Groups - First < kAbreast ? Groups - First : kAbreast;
  Update::template pass<Pass, kNow>(Row<Update, Groups - First - 1>{{run[First]}, last_gates, last_input_sums});
  if constexpr (First + kNow < Groups) {
    update_row<Update, Groups, Pass, First + kNow>(run, last_gates, last_input_sums);
  } else if constexpr (Pass + 1 < Update::kPasses) {
    update_row<Update, Groups, Pass + 1>(run, last_gates, last_input_sums);
  }
}

// With `Groups` of 0, their number is not known at compile time.
template <class Update, int Groups>
void run_groups(const RowSteps& given) {
  constexpr Index kRoom = Groups ? Groups * kLanes : kNarrowUnits, kStepsAhead = 2;
  constexpr bool kApart = Update::kInputGates > 0;
  const RowSteps s = given;
  const Index groups = Groups ? Groups : (s.hidden + kLanes - 1) / kLanes,
              last_apart = s.hidden - (groups - 1) * kLanes;
  alignas(kLine) float sums[Update::kGates * kRoom + kLanes] = {}, h[kRoom], c[kRoom];
  alignas(kLine) std::uint8_t levels[2 * kRoom];
  const Index last = (groups - 1) * kLanes;
  const auto read = [&](const float* from, float* own) __attribute__((always_inline)) {
    for (Index at = 0; at < last; at += kLanes) store(own + at, from ? load<Floats>(from + at) : Floats{});
    store(own + last, from ? load_first(from + last, last_apart) : Floats{});
  };
  const auto write = [&](const float* own, float* to) __attribute__((always_inline)) {
    for (Index at = 0; at < last; at += kLanes) store(to + at, load<Floats>(own + at));
    store_first(to + last, load<Floats>(own + last), last_apart);
  };
  read(s.h, h), read(s.c, c);
  float scale = 0;
  const bool rounds = s.recurrent->precision == Precision::int8, is_fine = s.recurrent->precision == Precision::int16;
  const Operand operand{rounds || is_fine ? static_cast<void*>(levels) : h, 0, &scale};
  const Index panels = (s.recurrent->outputs + kPanelWidth - 1) / kPanelWidth;
  Product product{s.recurrent, operand, 1, 0, panels, false, {s.recurrent_bias}, sums, 0, true};

  for (Index turn = 0; turn < s.steps; ++turn) {
    const Index step = s.reverse ? s.steps - 1 - turn : turn;
    const float* input_sums = row_of(s.input_sums, step);
    if (s.input_sums.rows && turn + kStepsAhead < s.steps) {  // the rows of a table may be anywhere
      const float* later = s.input_sums.rows[s.reverse ? step - kStepsAhead : step + kStepsAhead];
      for (Index at = 0; at < Update::kGates * groups * kLanes; at += kLine / 4) __builtin_prefetch(later + at);
    }
    if (rounds) round_values(h, last, last_apart, levels, &scale);
    if (is_fine) round_rows<round_finely_to>({h, s.hidden, 0}, 1, levels, 0, &scale);
    if (!kApart) product.addend.data = input_sums;
    product.backwards = turn & 1;
    s.multiply(product);
    if constexpr (Groups == 0) {
      update_units<Update>({sums, 0, c, h, 0, 1, s.hidden, 0, groups, nullptr, h, {input_sums}, false});
    } else {
      constexpr Index kLast = Update::kGates * (Groups - 1) * kLanes;
      const auto last_gates = gates_apart<Update::kGates>(sums + kLast, last_apart);
      const auto* gates = reinterpret_cast<const float*>(last_gates.at);
      if constexpr (kApart) {
        const auto inputs = gates_apart<Update::kInputGates>(input_sums + kLast, last_apart);
        update_row<Update, Groups>({{{sums, kLanes, c, h}, input_sums, h}}, gates,
                                   reinterpret_cast<const float*>(inputs.at));
      } else {
        update_row<Update, Groups>({{sums, kLanes, c, h}}, gates, nullptr);
      }
    }
    write(h, s.y + step * s.y_stride);
  }
  write(h, s.h);
  if (s.c) write(c, s.c);
}

template <class Update, int Groups = kNarrowGroups>
void run_row(const RowSteps& s) {
  if constexpr (Groups > 0) {
    if (s.hidden <= (Groups - 1) * kLanes) return run_row<Update, Groups - 1>(s);
    if (s.hidden <= Groups * kLanes) return run_groups<Update, Groups>(s);
  }
  run_groups<Update, 0>(s);
}

template <class Update>
constexpr UpdateKernels kUpdate{update_units<Update>, run_row<Update>};

}  // namespace
}  // namespace leanlstm
