// As kernels.cpp, for an instruction set that only adds a dot product of bytes to another. That halves the size of the
// library.
#include LEANLSTM_SIMD
// The vector operations come first; the kernels are written in them.
#include "gemm/products.h"

namespace leanlstm::tables {

extern const IntegerKernels LEANLSTM_ISA;
const IntegerKernels LEANLSTM_ISA = {LEANLSTM_NAME(LEANLSTM_ISA), multiply, row_product_of, start_groups};

}  // namespace leanlstm::tables
