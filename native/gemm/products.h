// Chooses the product for a factor's precision and form. With LEANLSTM_BASE, floats go to that instruction set.
#pragma once

#include "gemm/cp.h"
#include "gemm/one_row.h"
#include "gemm/sparse.h"
#ifndef LEANLSTM_WIDENS_BYTES
#include "gemm/int4.h"
#endif

namespace leanlstm {
#ifdef LEANLSTM_BASE
namespace tables {
extern const Kernels LEANLSTM_BASE;
}
#endif

namespace {

#ifdef LEANLSTM_WIDENS_BYTES
constexpr bool kWidensBytes = true;
constexpr decltype(nullptr) start_groups = nullptr;
#else
constexpr bool kWidensBytes = false;
#endif

template <class Format>
void multiply_in(const Product& p) {
  if (p.factor->first_blocks) return multiply_sparse<Format>(p);
  p.factor->diagonals ? multiply_by_gate<Format>(p) : multiply_dense<Format>(p);
}

void multiply(const Product& p) {
  const Precision precision = p.factor->precision;
  if (precision == Precision::int8) return multiply_in<Int8>(p);
  if (precision == Precision::int16) return multiply_dense<Int16>(p);
#ifndef LEANLSTM_WIDENS_BYTES
  if (precision == Precision::int4)
    return p.factor->first_blocks ? multiply_sparse<SparseInt4>(p) : multiply_nibbles(p);
#endif
#ifdef LEANLSTM_BASE
  tables::LEANLSTM_BASE.multiply(p);
#else
  precision == Precision::float32 ? multiply_in<Float32>(p) : multiply_in<Float16>(p);
#endif
}

Multiply row_product_of(const Factor& factor) {
  if (factor.precision == Precision::int8) return row_product_in<Int8>(factor);
  if (factor.precision == Precision::int16) return multiply_dense<Int16>;
#ifdef LEANLSTM_BASE
  return tables::LEANLSTM_BASE.row_product(factor);
#else
  return factor.precision == Precision::float32 ? row_product_in<Float32>(factor) : multiply_dense<Float16>;
#endif
}

}  // namespace
}  // namespace leanlstm
