// Runs a map that stands alone, such as an output layer.
#pragma once

#include "executor/chain.h"

namespace leanlstm {

// Rows of features as a grid, which covers a transposed batch. Strides are in floats; a row's features are adjacent.
struct Rows {
  const float* data;
  Index outer, inner, outer_stride, inner_stride;

  Index count() const { return outer * inner; }
  const float* at(Index row) const { return data + row / inner * outer_stride + row % inner * inner_stride; }
};

struct Affine {
  const Kernels* kernels;
  Chain map;
  const float* bias;  // padded to whole vectors, or null
  // Unless `exact` is 0, `map` is a preview, and that many of each row's outputs are computed again from `matrix`.
  Index exact;
  RowMajor matrix;
  const std::int32_t* places;  // null, or which of a row's `inputs` values the map reads
  Index inputs;
  // Chosen by packer/schedule.h:
  Index threads, parallel_rows;

  // `y` is [rows][outputs]. Any number of threads may call this at once.
  void run(const Rows& x, float* y) const;
};

}  // namespace leanlstm
