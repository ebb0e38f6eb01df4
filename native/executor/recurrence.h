// Runs one cell over a range of steps: the loop that everything else exists to feed.
#pragma once

#include <optional>

#include "executor/chain.h"
#include "executor/memo.h"
#include "executor/pool.h"

namespace leanlstm {

struct Cell {
  const Kind* kind;
  Chain input, recurrent;
  Chain later;       // empty, or the recurrent map of the kind's later gates, which `recurrent` then leaves out
  Chain lower;       // empty or, for dynamic precision, the plane that wide tiles add to the last recurrent factor
  Chain gate;        // empty, or an H-LSTM's map from the rectified sum of those two to the gates
  Chain projection;  // may be empty
  // Empty, or the first factor of both the recurrent map and the next layer's input map, whose chains then leave it
  // out. The cell passes its result on in place of h.
  Chain shared;
  Detector detector;
  std::optional<Variant> variant;
  Memo memo;          // of the input map and the bias; may be empty
  const float* bias;  // in the order of the packed gates, or of an H-LSTM's hidden layer
  const float *recurrent_bias, *gate_bias;
  const std::int32_t* places;  // null, or where a narrowed cell's units stand among the `width` that the caller sees
  Index hidden, width;
  bool reverse, fast_activations;
  // Chosen by packer/schedule.h:
  Index chunk_rows;   // rows (steps x batch) whose input product is one matrix product
  Index max_slices;   // threads that may share the units of one row
  Index thread_rows;  // the fewest rows of a batch worth a thread of their own
  bool takes_turns;   // whether a lone row gains by alternating its steps with those of the other direction

  Index c_width() const { return kind->has_c ? width : 0; }
  Index h_width() const { return places ? width : outputs(); }
  Index outputs() const { return (shared.empty() ? recurrent : shared).inputs(); }
  Index memory_stride() const { return round_up(width, kTile); }
  // The groups of units that threads must not divide: a tile of dynamic precision, or as many as fill whole panels.
  Index groups_together(Index lanes) const {
    return !lower.empty() ? kTile / lanes : kind->gates == kPanelVectors ? 1 : kPanelVectors;
  }
  bool has_fixed_gate() const { return !lower.empty() && detector.gate >= 0; }  // whose rows alone `lower` has
  bool is_watched() const { return !lower.empty() && detector.gate < 0; }
  Index passed_on() const { return recurrent.inputs(); }
  // Whether `run_rows` can take it.
  bool is_narrow() const {
    const Factor& factor = recurrent.factors[0];
    return hidden <= kNarrowUnits && recurrent.factors.size() == 1 && !factor.first_blocks &&
           factor.precision != Precision::int4 && lower.empty() && later.empty() && gate.empty() &&
           projection.empty() && shared.empty() && !variant;
  }
};

// Rows of features by step. Strides are in floats, and a row's features are adjacent.
struct Sequence {
  float* data;
  Index step_stride, row_stride;
  Index first_step = 0;                  // the step that `data` starts at
  const std::int64_t* starts = nullptr;  // for a packed sequence, each step's first row, in place of `step_stride`
  const std::int64_t* ids = nullptr;     // in place of `data`: each row is that row of the cells' table
  Index cell_stride = 0;                 // from one direction's outputs to the other's, unless they lie side by side

  Index offset(Index step, Index row) const {
    return (starts ? starts[step] * row_stride : (step - first_step) * step_stride) + row * row_stride;
  }
  float* at(Index step, Index row) const { return data + offset(step, row); }
};

// Which rows of the batch take part in each step.
struct Attendance {
  Index batch;
  const std::int64_t* starts;  // null, or steps + 1 ascending values: only the first starts[t + 1] - starts[t] exist
  const std::uint8_t* mask;    // null, or [steps][batch]: a row with 0 keeps its state and puts out zeros
};

// One thread's share of a cell: some rows of the batch, and a slice of the units.
struct CellShare {
  const Cell* cell;
  Sequence x, y;  // must not overlap
  bool pads;      // whether y is as wide as the caller's h; between layers it holds just the cell's own units
  Attendance attendance;
  Index first_step, end_step, first_row, end_row;
  float *h, *c;   // the cell's state, [batch][h_width] and [batch][c_width]; updated in place
  float* memory;  // likewise the detector's, [batch][kDetectorFields][width, in whole tiles]; null if no cell has one
  Index slice, slices;
  Progress* progress;  // of the slices of these rows; starts at zero
};

// Whether one thread is the faster for taking the steps of a layer's two directions in turn.
bool take_turns(const CellShare& first, const CellShare& second);

class Recurrence {
 public:
  // Makes room for a share. Running it then allocates nothing, so a worker cannot fail while others wait for it.
  void reserve(const CellShare& share);
  // The slices of the same rows exchange h through the memory of `leader`, which runs slice 0.
  void run(const Kernels& kernels, const CellShare& share, Recurrence& leader);
  // Two shares that `take_turns`. The second uses the memory of `other`.
  void run_in_turn(const Kernels& kernels, const CellShare& first, const CellShare& second, Recurrence& other);

 private:
  class Block;
  ChainRunner chains_;
  Buffer<float> gates_, c_, h_, fresh_[2], projected_, shared_, step_sums_, deep_gates_, staged_h_, unpadded_,
      residual_;
  Buffer<const float*> addends_;
  Buffer<std::uint8_t> wide_;
};

}  // namespace leanlstm
