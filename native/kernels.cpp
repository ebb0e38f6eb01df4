// The kernels of one instruction set. CMake compiles this file once for each, and the table is all that it exports.
#include LEANLSTM_SIMD
// The vector operations come first; the kernels are written in them.
#include "cells/detector.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "cells/tape.h"
#include "gemm/products.h"
#include "gemm/rounding.h"
#include "ops/elementwise.h"
#include "ops/hashing.h"
#include "ops/matmul.h"
#include "ops/merging.h"
#include "ops/planes.h"
#include "ops/selection.h"
#include "ops/windows.h"
#include "ops/winograd.h"

namespace leanlstm {
namespace {

template <class Format>
Layout layout_in(Form form) {
  return form == Form::sparse ? kSparseLayout<Format> : form == Form::cp ? kCpLayout<Format> : kDenseLayout<Format>;
}

Layout layout(Precision precision, Form form) {
  if (precision == Precision::int4) return layout_in<SparseInt4>(form);
  if (precision == Precision::int16) return kDenseLayout<Int16>;
  return precision == Precision::int8 ? layout_in<Int8>(form) : layout_in<Float32>(form);
}

}  // namespace
}  // namespace leanlstm

namespace leanlstm::tables {

extern const Kernels LEANLSTM_ISA;
const Kernels LEANLSTM_ISA = {LEANLSTM_NAME(LEANLSTM_ISA),
                              kLanes,
                              Float16::kVectorBytes == sizeof(Floats),
                              kWidensBytes,
                              round_rows<round_to>,
                              round_rows<round_finely_to>,
                              spread_row,
                              layout,
                              multiply,
                              row_product_of,
                              {kLstm, kGru, kGruResetFirst, kRnnTanh, kRnnRelu},
                              start_groups,
                              choose_tiles,
                              watch_cells,
                              hash_row,
                              note_peaks,
                              select_largest,
                              recompute,
                              merge,
                              compress,
                              expand,
                              multiply_dense<Transposed>,
                              elementwise,
                              sum_of,
                              largest_of,
                              dot_rows,
                              multiply_plain,
                              pool_rows,
                              pool_windows,
                              copy_windows,
                              patch_to_points,
                              points_to_patch,
                              multiply_planes};

}  // namespace leanlstm::tables
