// One matrix product of a training step, outside any cell.
#pragma once

#include "training/matrix.h"

namespace leanlstm {

struct Side {
  Grid stored;
  bool transposed;
};

// out = left x right, which is (rows, terms) x (terms, outputs). `out` has rows of whole vectors,
// which must be zeros if `left` is transposed.
void train_product(const Kernels& kernels, Index threads, Side left, Side right, Index rows, Index terms, Index outputs,
                   Grid out);

}  // namespace leanlstm
