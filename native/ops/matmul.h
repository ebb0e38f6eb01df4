// Products of two matrices that both come with a call, as in attention. Nothing is read or written past a row's end.
#pragma once

#include "ops/elementwise.h"

namespace leanlstm {
namespace {

void dot_rows(const float* x, const RowMajor& matrix, Index outputs, float* out) {
  for (Index output = 0; output < outputs; ++output) {
    const float* row = matrix.values + output * matrix.stride;
    Floats sums{};
    for (Index at = 0; at < matrix.inputs; at += kLanes) {
      const Index count = lesser(kLanes, matrix.inputs - at);
      sums = multiply_add(read_some({x, 1}, at, count), read_some({row, 1}, at, count), sums);
    }
    out[output] = lane_sum(sums);
  }
}

// R rows by V vectors, of which the last has so many `lanes`.
template <int R, int V>
LEANLSTM_INLINE void plain_tile(const RowMajor& a, const RowMajor& b, Index column, Index lanes, float* out,
                                Index outputs) {
  Floats sums[R][V] = {};
  for (Index term = 0; term < b.inputs; ++term) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      const Floats values = read_some({b.values + term * b.stride, 1}, column + v * kLanes, lanes);
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r)
      sums[r][v] = multiply_add(splat(a.values[r * a.stride + term]), values, sums[r][v]);
    }
  }
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) store_first(out + r * outputs + column + v * kLanes, sums[r][v], lanes);
  }
}

template <int R, int V>
void plain_rows(const RowMajor a, const RowMajor b, Index outputs, float* out) {
  Index at = 0;
  for (; at + V * kLanes <= outputs; at += V * kLanes) plain_tile<R, V>(a, b, at, kLanes, out, outputs);
  for (; at < outputs; at += kLanes) plain_tile<R, 1>(a, b, at, lesser(kLanes, outputs - at), out, outputs);
}

void multiply_plain(const RowMajor& a, Index rows, const RowMajor& b, Index outputs, float* out) {
  const auto from = [&](Index row) { return RowMajor{a.values + row * a.stride, a.inputs, a.stride}; };
  Index row = 0;
  for (; row + 4 <= rows; row += 4) plain_rows<4, 2>(from(row), b, outputs, out + row * outputs);
  for (; row < rows; ++row) plain_rows<1, 4>(from(row), b, outputs, out + row * outputs);
}

}  // namespace
}  // namespace leanlstm
