// All the memory that a call works in, its workers' too. It is kept, so that a repeated call allocates nothing.
#pragma once

#include "executor/affine.h"
#include "executor/recurrence.h"

namespace leanlstm {

struct Workspace {
  Buffer<char> values;  // of a graph
  Buffer<float> between_layers[2], detectors, patches, states;
  Buffer<Tap> taps;
  std::vector<Recurrence> recurrences;
  std::vector<CellShare> shares;
  std::vector<AffineRunner> affines;
  ChainRunner short_calls;

  // Calls `work` with the calling thread's own, and then gives back what only one long call needed.
  template <class Work>
  static void lend(const Work& work) {
    constexpr Index kKeptBytes = 16 << 20;
    Workspace& own = of_this_thread();
    work(own);
    own.values.release_if_over(kKeptBytes);
    for (Buffer<float>& buffer : own.between_layers) buffer.release_if_over(kKeptBytes);
  }

  static Workspace& of_this_thread();
};

}  // namespace leanlstm
