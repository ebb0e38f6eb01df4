// Takes a cell's update through all the rows and units of a step, several vectors abreast.
#pragma once

#include "cells/activations.h"

namespace leanlstm {
namespace {

// Where a group lies. `apart` is the distance between its gates.
struct Place {
  const float *gates, *input_sums;
  Index apart;
  const float* old_h;
  float *c, *h;
};

// Whole groups that follow one another. Their places are constant offsets, which spares the arithmetic on addresses.
template <class Update>
struct Run {
  Place first;

  LEANLSTM_INLINE Place operator[](Index n) const {
    const Index units = n * kLanes;
    return {first.gates + Update::kGates * units,
            first.input_sums + Update::kInputGates * units,
            kLanes,
            first.old_h + units,
            first.c + units,
            first.h + units};
  }
  LEANLSTM_INLINE Run operator+(Index n) const {
    const Place at = (*this)[n];
    return {{opaque(at.gates), opaque(at.input_sums), kLanes, opaque(at.old_h), opaque(at.c), opaque(at.h)}};
  }
};

// These stand inside a function with N and `places`.
#define LEANLSTM_GATE(sums, gate) LEANLSTM_EACH(load<Floats>(places[n].sums + (gate) * places[n].apart))
#define LEANLSTM_STORE(state, value) LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store(places[n].state, value)

// The groups that did not make a run, gathered from all rows.
template <class Update, int Pass = 0>
void update_scattered(const Place* places, Index count) {
  Index at = 0;
  for (; at + kAbreast <= count; at += kAbreast) Update::template pass<Pass, kAbreast>(places + at);
  for (; at + 2 <= count; at += 2) Update::template pass<Pass, 2>(places + at);
  if (at < count) Update::template pass<Pass, 1>(places + at);
  if constexpr (Pass + 1 < Update::kPasses) update_scattered<Update, Pass + 1>(places, count);
}

// An `Update` says how many gates lie in a group of its sums (kGates) and of the input's (kInputGates, or 0). It works
// in one or two passes (kPasses), so that a vector's activations do not all wait on one another.
template <class Update>
void update_units(const CellStep& given) {
  const CellStep s = given;
  const Index first = s.first_group * kLanes, end = lesser(s.end_group * kLanes, s.hidden);
  const Index in_run = (end - first) / (kAbreast * kLanes) * kAbreast;
  const auto place = [&](Index row, Index unit) {
    const Index state = row * s.state_stride + unit;
    const float* inputs = Update::kInputGates ? row_of(s.input_sums, row) + Update::kInputGates * unit : nullptr;
    return Place{s.gates + row * s.gates_stride + Update::kGates * unit,
                 inputs,
                 lesser(kLanes, end - unit),
                 s.old_h + state,
                 s.c + state,
                 s.h + state};
  };
  const auto takes_part = [&](Index row) { return !s.live || s.live[row]; };

  for (Index row = 0; row < s.rows; ++row) {
    for (Index at = 0; at < in_run && takes_part(row); at += kAbreast) {
      Update::template pass<0, kAbreast>(Run<Update>{place(row, first)} + at);
    }
  }
  Place places[32];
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
  for (Index row = 0; Update::kPasses > 1 && row < s.rows; ++row) {
    for (Index at = 0; at < in_run && takes_part(row); at += kAbreast) {
      Update::template pass<Update::kPasses - 1, kAbreast>(Run<Update>{place(row, first)} + at);
    }
  }
}

}  // namespace
}  // namespace leanlstm
