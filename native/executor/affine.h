// Runs a map that stands alone, such as an output layer.
#pragma once

#include "executor/chain.h"
#include "executor/windows.h"

namespace leanlstm {

// Rows of features as a grid, which covers a transposed batch. Strides are in floats; a row's features are adjacent.
struct Rows {
  const float* data;
  Index outer, inner, outer_stride, inner_stride;
  bool padded = true;                // or else they have only the units that a narrowed map reads
  const Windows* windows = nullptr;  // if the rows are those of an image at `data`
  Index step = 0;                    // of a loop that applies the map in each

  Index count() const { return outer * inner; }
  bool are_evenly_spaced() const { return outer == 1 || outer_stride == inner * inner_stride; }
  const float* at(Index row) const { return data + row / inner * outer_stride + row % inner * inner_stride; }
};

struct Workspace;
class Winograd;

// The outputs of one rank. Their factor reads the first of the values that the last one is given.
struct Band {
  Factor factor;
  const float* bias;
};

// If there are any, they stand in for the last factor. `sources` and `starts` are those of a Merge.
struct Bands {
  std::vector<Band> each;
  const std::uint8_t* sources = nullptr;
  const std::int32_t* starts = nullptr;

  bool empty() const { return each.empty(); }
};

struct Affine {
  const Kernels* kernels;
  Chain map;
  Bands bands;
  // None, or the last factor for each. They read their own inputs, and give their own outputs.
  std::vector<Band> groups;
  const float* bias;  // padded to whole vectors, or null
  // Unless `exact` is 0, `map` is a preview, and that many of each row's outputs are computed again from `matrix`.
  Index exact;
  RowMajor matrix;
  const std::int32_t* places;  // null, or which of a row's `inputs` values the map reads
  Index inputs;
  // Chosen by packer/schedule.h:
  Index threads, parallel_rows;
  mutable std::shared_ptr<const Winograd> winograd = nullptr;  // made by the first plan that wants it

  Index group_count() const { return std::max<Index>(groups.size(), 1); }
  bool is_plain() const { return bands.empty() && !exact && !places; }
  bool is_dense_float32() const { return map.is_dense_float32() && is_plain(); }

  // `y` is [rows][outputs]. Any number of threads may call this at once.
  void run(const Rows& x, float* y) const;
  void run(const Rows& x, float* y, Workspace& workspace, const Epilogue& epilogue = {}) const;
};

// One thread's part of a call.
class AffineRunner {
 public:
  void reserve(const Affine& affine, const Rows& x);
  // With a preview, bands, groups or an epilogue, the panels must be all of them.
  void run(const Affine& affine, const Rows& x, float* y, Index first_row, Index end_row, Index first_panel,
           Index end_panel, const Epilogue& epilogue);

 private:
  // Some rows of a call, from the `first` of those in `x`.
  struct Chunk {
    Rows x;
    Index first, rows;
  };

  Chunk take(const Affine& affine, Chunk chunk, Index group);
  Chunk copy_windows(const Affine& affine, const Chunk& chunk);
  Chunk gather(const Affine& affine, const Chunk& chunk);
  void write(const Affine& affine, const float* bias, Index rows, Index first_panel, Index end_panel, float* out,
             bool backwards = false);
  void write_bands(const Affine& affine, Index rows, float* out);
  void preview(const Affine& affine, const Chunk& chunk, float* out);

  ChainRunner chains_;
  Buffer<Tap> taps_;
  Buffer<float> windows_, gathered_, last_panel_, peaks_, values_, band_;
  Buffer<std::int32_t> vectors_, chosen_;
  Index peaks_stride_ = 0;
};

}  // namespace leanlstm
