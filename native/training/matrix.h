// Products with float32 matrices that change from call to call, and so are packed in each.
#pragma once

#include <algorithm>

#include "executor/scratch.h"
#include "training/block.h"

namespace leanlstm {

// Rows of adjacent floats.
struct Grid {
  float* data = nullptr;
  Index stride = 0;

  explicit operator bool() const { return data; }
  float* operator[](Index row) const { return data + row * stride; }
  Grid from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
};

inline Grid grid_in(FloatBlock& block, Index rows, Index width) {
  block.reserve(rows * row_stride(width));
  return {block.data(), row_stride(width)};
}

// The right side of a product, (terms, outputs), as a `Factor` for each block of terms.
class Matrix {
 public:
  void shape(const Kernels& kernels, Index terms, Index outputs);
  Index terms() const { return terms_; }

  void set_term(Index term, const float* outputs);
  // Sets the terms from `first` to `end`, given a row for each output.
  void set_transposed(Index first, Index end, Grid source);

  // out = addend + left x this. `out` is written in whole vectors.
  void multiply(Grid left, Index rows, Grid addend, Grid out) const;
  // out += transpose(left) x this
  void accumulate(Grid left, Index rows, Grid out) const;

 private:
  float* place(Index term, Index first_output) const;
  template <bool kTransposed>
  void product(Grid left, Index rows, Grid addend, Grid out) const;

  const Kernels* kernels_ = nullptr;
  Index terms_ = 0, outputs_ = 0, padded_ = 0, panel_ = 0, depth_ = 0;
  FloatBlock values_;
};

}  // namespace leanlstm
