// The whole product of one row with a small factor, for the loop of a narrow layer. It adds in the order of dense.h.
#pragma once

#include "gemm/dense.h"

namespace leanlstm {
namespace {

// All `V` vectors of it.
template <class Format, int V>
void multiply_row(const Product& p) {
  const Index terms = term_count<Format>(*p.factor), bytes = terms * kPanelVectors * Format::kVectorBytes;
  const char* weights = static_cast<const char*>(p.factor->weights);
  constexpr int kWhole = V / kPanelVectors * kPanelVectors;
  if constexpr (kWhole) tile<Format, 1, kWhole>(p, {weights, terms, bytes, 0}, 0, nullptr);
  if constexpr (V > kWhole) {
    tile<Format, 1, V - kWhole>(p, {weights + V / kPanelVectors * bytes, terms, bytes, kWhole * kLanes}, 0, nullptr);
  }
}

template <class Format, int V = 3 * kNarrowGroups>
Multiply row_product_in(const Factor& factor) {
  if constexpr (V > 0) {
    const Index vectors = (factor.outputs + kLanes - 1) / kLanes;
    if (vectors <= V) return vectors == V ? multiply_row<Format, V> : row_product_in<Format, V - 1>(factor);
  }
  return multiply_dense<Format>;
}

}  // namespace
}  // namespace leanlstm
