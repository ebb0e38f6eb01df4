// The kernels of one instruction set. CMake compiles this file once for each, and the table is all that it exports.
#include LEANLSTM_SIMD
// The vector operations come first; the kernels are written in them.
#include "kernels/cell.h"
#include "kernels/product.h"
#include "kernels/rounding.h"

#define LEANLSTM_QUOTE(name) #name
#define LEANLSTM_NAME(name) LEANLSTM_QUOTE(name)

namespace leanlstm::tables {

extern const Kernels LEANLSTM_ISA;
const Kernels LEANLSTM_ISA = {LEANLSTM_NAME(LEANLSTM_ISA), kLanes, kWeightOffset, round_row, multiply, step};

}  // namespace leanlstm::tables
