// The kernels of one instruction set. CMake compiles this file once for each, and the table is all that it exports.
#include LEANLSTM_SIMD
// The vector operations come first; the kernels are written in them.
#include "kernels/by_gate.h"
#include "kernels/cell.h"
#include "kernels/detector.h"
#include "kernels/hashing.h"
#include "kernels/nibbles.h"
#include "kernels/product.h"
#include "kernels/rounding.h"
#include "kernels/selection.h"
#include "kernels/sparse.h"
#include "kernels/training.h"
#include "kernels/variant.h"

#define LEANLSTM_QUOTE(name) #name
#define LEANLSTM_NAME(name) LEANLSTM_QUOTE(name)

namespace leanlstm {
namespace {

template <class Format>
void multiply_in(const Product& p) {
  if (p.factor->first_blocks) return multiply_sparse<Format>(p);
  p.factor->diagonals ? multiply_by_gate<Format>(p) : multiply_dense<Format>(p);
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
                              multiply,
                              step,
                              step_variant,
                              start_groups,
                              choose_tiles,
                              watch_cells,
                              hash_row,
                              note_peaks,
                              select_largest,
                              recompute,
                              {activate, advance, compress, expand, retreat, multiply_dense<Transposed>}};

}  // namespace leanlstm::tables
