// Takes a cell's update through all the rows and units of a step, several vectors abreast.
#pragma once

#include "cells/activations.h"

namespace leanlstm {
namespace {

// Where a group lies. `apart` is the distance between its gates.
template <bool SumsApart>
struct Place {
  const float* gates;
  Index apart;
  float *c, *h;
};

template <>
struct Place<true> : Place<false> {
  const float *input_sums, *old_h;
};

template <class Update>
using PlaceOf = Place<(Update::kInputGates > 0)>;

// Whole groups that follow one another. Their places are constant offsets, which spares the arithmetic on addresses.
template <class Update>
struct Run {
  PlaceOf<Update> first;

  LEANLSTM_INLINE PlaceOf<Update> operator[](Index n) const {
    PlaceOf<Update> at = first;
    at.gates += Update::kGates * n * kLanes, at.apart = kLanes, at.c += n * kLanes, at.h += n * kLanes;
    if constexpr (Update::kInputGates > 0) at.input_sums += Update::kInputGates * n * kLanes, at.old_h += n * kLanes;
    return at;
  }
  LEANLSTM_INLINE Run operator+(Index n) const {
    PlaceOf<Update> at = (*this)[n];
    at.gates = opaque(at.gates), at.c = opaque(at.c), at.h = opaque(at.h);
    if constexpr (Update::kInputGates > 0) at.input_sums = opaque(at.input_sums), at.old_h = opaque(at.old_h);
    return {at};
  }
};

// These stand inside a function with N and `places`.
#define LEANLSTM_GATE(sums, gate) LEANLSTM_EACH(load<Floats>(places[n].sums + (gate) * places[n].apart))
#define LEANLSTM_STORE(state, value) LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(places[n].state, value)

// The groups that did not make a run, gathered from all rows.
template <class Update, int Pass = 0>
void update_scattered(const PlaceOf<Update>* places, Index count) {
  Index at = 0;
  for (; at + kAbreast <= count; at += kAbreast) Update::template pass<Pass, kAbreast>(places + at);
  for (; at + 2 <= count; at += 2) Update::template pass<Pass, 2>(places + at);
  if (at < count) Update::template pass<Pass, 1>(places + at);
  if constexpr (Pass + 1 < Update::kPasses) update_scattered<Update, Pass + 1>(places, count);
}

// One pass over whole groups in a row.
template <class Update, int Pass>
LEANLSTM_INLINE void update_run(const Run<Update> run, Index count) {
  Index at = 0;
  for (; at + kAbreast <= count; at += kAbreast) Update::template pass<Pass, kAbreast>(run + at);
  if (kAbreast > 2 && at + 2 <= count) Update::template pass<Pass, 2>(run + at);
}

// An `Update` says how many gates lie in a group of its sums (kGates) and of the input's (kInputGates, or 0). It works
// in one or two passes (kPasses), so that a vector's activations do not all wait on one another.
template <class Update>
void update_units(const CellStep& given) {
  const CellStep s = given;
  const Index first = s.first_group * kLanes, end = lesser(s.end_group * kLanes, s.hidden);
  // A lone row has no others to fill a narrower run with.
  const Index in_run = (end - first) / kLanes & -(s.rows == 1 ? 2 : kAbreast);
  const auto place = [&](Index row, Index unit) {
    const Index state = row * s.state_stride + unit;
    const Place<false> own{s.gates + row * s.gates_stride + Update::kGates * unit, lesser(kLanes, end - unit),
                           s.c + state, s.h + state};
    if constexpr (Update::kInputGates > 0) {
      return Place<true>{own, row_of(s.input_sums, row) + Update::kInputGates * unit, s.old_h + state};
    } else {
      return own;
    }
  };
  const auto takes_part = [&](Index row) { return !s.live || s.live[row]; };

  for (Index row = 0; in_run && row < s.rows; ++row) {
    if (takes_part(row)) update_run<Update, 0>({place(row, first)}, in_run);
  }
  PlaceOf<Update> places[32];
  Index count = 0;
  for (Index row = 0; row < s.rows; ++row) {
    for (Index unit = first + in_run * kLanes; unit < end && takes_part(row); unit += kLanes) {
      places[count] = place(row, unit);
      if (++count < Index(sizeof places / sizeof *places)) continue;
      update_scattered<Update>(places, count);
      count = 0;
    }
  }
  if (count) update_scattered<Update>(places, count);
  for (Index row = 0; Update::kPasses > 1 && in_run && row < s.rows; ++row) {
    if (takes_part(row)) update_run<Update, Update::kPasses - 1>({place(row, first)}, in_run);
  }
}

}  // namespace
}  // namespace leanlstm
