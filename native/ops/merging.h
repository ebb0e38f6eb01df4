// Puts the outputs of bands back in their order, a vector at a time. A store for each would take as long as the
// products.
#pragma once

#include "cells/activations.h"

namespace leanlstm {
namespace {

// Only the low bits of each lane number count.
LEANLSTM_INLINE Floats permuted(Floats x, Ints lanes) {
#ifdef __clang__
  Floats result;
  LEANLSTM_UNROLLED(int lane = 0; lane < kLanes; ++lane) result[lane] = x[lanes[lane] & (kLanes - 1)];
  return result;
#else
  return __builtin_shuffle(x, lanes);
#endif
}

template <int N>
void merge_rows(const Merge& m, Index row) {
  const std::int32_t* starts = m.starts + m.first / kLanes * m.bands;
  for (Index at = m.first; at < m.end; at += kLanes, starts += m.bands) {
    const Ints sources = load_bytes(m.sources + at);
    const auto of_band = [&](Index band) __attribute__((always_inline)) {
      const float* from = m.values + (row * m.stride + m.offsets[band] + starts[band]);
      return LEANLSTM_EACH(permuted(load<Floats>(from + n * m.stride), sources));
    };
    auto merged = of_band(0);
    for (Index band = 1; band < m.bands; ++band) {
      const Ints taken = sources >= int(16 * band);
      const auto own = of_band(band);
      merged = LEANLSTM_EACH(taken ? own.at[n] : merged.at[n]);
    }
    const Index count = lesser(kLanes, m.end - at);
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n) store_first(m.out + (row + n) * m.out_stride + at, merged.at[n], count);
  }
}

void merge(const Merge& given) {
  const Merge m = given;
  Index row = 0;
  for (; row + 3 <= m.rows; row += 3) merge_rows<3>(m, row);
  for (; row < m.rows; ++row) merge_rows<1>(m, row);
}

}  // namespace
}  // namespace leanlstm
