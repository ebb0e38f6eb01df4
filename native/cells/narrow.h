// Takes one row of a narrow layer through many steps in one call.
//
// Such a step is bound by its latency, and the executor's bookkeeping would take longer than its arithmetic. That
// arithmetic is the general path's own, so a row gets the same bits either way. The two directions of a layer take
// their steps in turn, and the processor works on one while the other waits.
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
class RowLoop {
 public:
  LEANLSTM_INLINE void begin(const RowSteps& given) {
    s_ = given;
    last_apart_ = s_.hidden - last();
    read(s_.h, h_), read(s_.c, c_);
    store(sums_ + Update::kGates * s_.hidden, Floats{});  // the last gate's vector reaches beyond the product's
    precision_ = s_.recurrent->precision;
    const bool rounds = precision_ == Precision::int8 || precision_ == Precision::int16;
    const Operand operand{rounds ? static_cast<void*>(levels_) : h_, 0, &scale_};
    const Index panels = (s_.recurrent->outputs + kPanelWidth - 1) / kPanelWidth;
    product_ = {s_.recurrent, operand, 1, 0, panels, false, {s_.recurrent_bias}, sums_, 0, true};
  }

  LEANLSTM_INLINE void take(Index turn) {
    const Index step = s_.reverse ? s_.steps - 1 - turn : turn;
    const float* input_sums = row_of(s_.input_sums, step);
    if (s_.input_sums.rows && turn + kStepsAhead < s_.steps) {  // the rows of a table may be anywhere
      const float* later = s_.input_sums.rows[s_.reverse ? step - kStepsAhead : step + kStepsAhead];
      for (Index at = 0; at < Update::kGates * groups() * kLanes; at += kLine / 4) __builtin_prefetch(later + at);
    }
    if (precision_ == Precision::int8) round_values(h_, last(), last_apart_, levels_, &scale_);
    if (precision_ == Precision::int16) round_rows<round_finely_to>({h_, s_.hidden, 0}, 1, levels_, 0, &scale_);
    if (!kApart) product_.addend.data = input_sums;
    product_.backwards = turn & 1;
    s_.multiply(product_);
    if constexpr (Groups == 0) {
      update_units<Update>({sums_, 0, c_, h_, 0, 1, s_.hidden, 0, groups(), nullptr, h_, {input_sums}, false});
    } else {
      constexpr Index kLast = Update::kGates * (Groups - 1) * kLanes;
      const auto last_gates = gates_apart<Update::kGates>(sums_ + kLast, last_apart_);
      const auto* gates = reinterpret_cast<const float*>(last_gates.at);
      if constexpr (kApart) {
        const auto inputs = gates_apart<Update::kInputGates>(input_sums + kLast, last_apart_);
        update_row<Update, Groups>({{{sums_, kLanes, c_, h_}, input_sums, h_}}, gates,
                                   reinterpret_cast<const float*>(inputs.at));
      } else {
        update_row<Update, Groups>({{sums_, kLanes, c_, h_}}, gates, nullptr);
      }
    }
    write(h_, s_.y + step * s_.y_stride);
  }

  LEANLSTM_INLINE void end() const {
    write(h_, s_.h);
    if (s_.c) write(c_, s_.c);
  }

 private:
  static constexpr Index kRoom = Groups ? Groups * kLanes : kNarrowUnits, kStepsAhead = 2;
  static constexpr bool kApart = Update::kInputGates > 0;

  LEANLSTM_INLINE Index groups() const { return Groups ? Groups : (s_.hidden + kLanes - 1) / kLanes; }
  LEANLSTM_INLINE Index last() const { return (groups() - 1) * kLanes; }

  LEANLSTM_INLINE void read(const float* from, float* own) const {
    for (Index at = 0; at < last(); at += kLanes) store(own + at, from ? load<Floats>(from + at) : Floats{});
    store(own + last(), from ? load_first(from + last(), last_apart_) : Floats{});
  }

  LEANLSTM_INLINE void write(const float* own, float* to) const {
    for (Index at = 0; at < last(); at += kLanes) store(to + at, load<Floats>(own + at));
    store_first(to + last(), load<Floats>(own + last()), last_apart_);
  }

  alignas(kLine) float sums_[Update::kGates * kRoom + kLanes], h_[kRoom], c_[kRoom];
  alignas(kLine) std::uint8_t levels_[2 * kRoom];
  float scale_;
  RowSteps s_;
  Product product_;
  Precision precision_;
  Index last_apart_;
};

template <class Update, int Groups>
void run_groups(const RowSteps* rows, Index count) {
  RowLoop<Update, Groups> loops[kRowsInTurn];
  const auto end = loops + count;
  for (auto loop = loops; loop < end; ++loop) loop->begin(rows[loop - loops]);
  for (Index turn = 0, steps = rows->steps; turn < steps; ++turn) {
    for (auto loop = loops; loop < end; ++loop) loop->take(turn);
  }
  for (auto loop = loops; loop < end; ++loop) loop->end();
}

template <class Update, int Groups = kNarrowGroups>
void run_rows(const RowSteps* rows, Index count) {
  if constexpr (Groups > 0) {
    if (rows->hidden <= (Groups - 1) * kLanes) return run_rows<Update, Groups - 1>(rows, count);
    if (rows->hidden <= Groups * kLanes) return run_groups<Update, Groups>(rows, count);
  }
  run_groups<Update, 0>(rows, count);
}

template <class Update>
constexpr UpdateKernels kUpdate{update_units<Update>, run_rows<Update>};

}  // namespace
}  // namespace leanlstm
