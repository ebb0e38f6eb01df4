// The kernels of one instruction set. CMake compiles this file once for each, and the table is all that it exports.
#include LEANLSTM_SIMD
// The vector operations come first; the kernels are written in them.
#include "cells/detector.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "cells/tape.h"
#include "gemm/cp.h"
#include "gemm/dense.h"
#include "gemm/int4.h"
#include "gemm/rounding.h"
#include "gemm/sparse.h"
#include "ops/elementwise.h"
#include "ops/hashing.h"
#include "ops/selection.h"

#define LEANLSTM_QUOTE(name) #name
#define LEANLSTM_NAME(name) LEANLSTM_QUOTE(name)

namespace leanlstm {
namespace {

template <class Format>
void multiply_in(const Product& p) {
  if (p.factor->first_blocks) return multiply_sparse<Format>(p);
  p.factor->diagonals ? multiply_by_gate<Format>(p) : multiply_dense<Format>(p);
}

template <class Format>
Layout layout_in(Form form) {
  return form == Form::sparse ? kSparseLayout<Format> : form == Form::cp ? kCpLayout<Format> : kDenseLayout<Format>;
}

Layout layout(Precision precision, Form form) {
  if (precision == Precision::int4) return form == Form::sparse ? kSparseLayout<SparseInt4> : kInt4Layout;
  return precision == Precision::int8 ? layout_in<Int8>(form) : layout_in<Float32>(form);
}

void multiply(const Product& p) {
  switch (p.factor->precision) {
    case Precision::float32:
      return multiply_in<Float32>(p);
    case Precision::float16:
      return multiply_in<Float16>(p);
    case Precision::int8:
      return multiply_in<Int8>(p);
    case Precision::int4:
      return p.factor->first_blocks ? multiply_sparse<SparseInt4>(p) : multiply_nibbles(p);
  }
}

}  // namespace
}  // namespace leanlstm

namespace leanlstm::tables {

extern const Kernels LEANLSTM_ISA;
const Kernels LEANLSTM_ISA = {LEANLSTM_NAME(LEANLSTM_ISA),
                              kLanes,
                              round_row,
                              spread_row,
                              layout,
                              multiply,
                              {kLstm, kGru, kGruResetFirst, kRnnTanh, kRnnRelu},
                              start_groups,
                              choose_tiles,
                              watch_cells,
                              hash_row,
                              note_peaks,
                              select_largest,
                              recompute,
                              compress,
                              expand,
                              multiply_dense<Transposed>,
                              elementwise,
                              sum_of,
                              largest_of,
                              dot_rows,
                              sum_rows};

}  // namespace leanlstm::tables
