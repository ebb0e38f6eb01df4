// Runs a stack of layers, and shares each among the threads.
#pragma once

#include <vector>

#include "executor/recurrence.h"

namespace leanlstm {

struct Workspace;

struct NetworkCall {
  Index steps;
  Attendance attendance;
  Sequence x, y;
  float *h, *c;             // [cells][batch][width], updated in place
  float* memory = nullptr;  // likewise the detectors'; without it, they start afresh
  bool pads = true;         // or else y has only the units that a narrowed layer kept
};

struct Network {
  const Kernels* kernels;
  std::vector<std::vector<Cell>> layers;  // of one cell, or of two whose outputs lie side by side
  Index spare_cells;                      // of layers that were dropped; their rows of the state come out as zeros
  // Chosen by packer/schedule.h:
  Index threads;
  Index parallel_rows;  // a call of fewer rows (steps x batch) is over before a worker would wake
  Index span_rows;      // rows that go through all layers before the next ones start, if no cell runs in reverse

  Index inputs() const { return layers[0][0].input.inputs(); }
  const Kind& kind() const { return *layers[0][0].kind; }
  Index c_width() const { return layers[0][0].c_width(); }  // 0 for a kind without one
  Index h_width() const { return layers[0][0].h_width(); }
  Index outputs() const { return h_width() * Index(layers.back().size()); }
  Index cells() const;
  Index memory_per_row() const { return kDetectorFields * layers[0][0].memory_stride(); }

  // Any number of threads may call this at once.
  void run(const NetworkCall& call) const;
  void run(const NetworkCall& call, Workspace& workspace) const;
};

}  // namespace leanlstm
