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

// R rows by V vectors, of which the last has so many `lanes`. With `adds`, the sums go on from those in `out`.
template <int R, int V>
LEANLSTM_INLINE void plain_tile(const RowMajor& a, const RowMajor& b, Index column, Index lanes, float* out,
                                Index outputs, bool adds = false) {
  Floats sums[R][V], values[V];
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      sums[r][v] = adds ? load<Floats>(out + r * outputs + column + v * kLanes) : Floats{};
    }
  }
  for (Index term = 0; term < b.inputs; ++term) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      values[v] = read_some({b.values + term * b.stride, 1}, column + v * kLanes, lanes);
    }
    LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
      const Floats factor = splat(a.values[r * a.stride + term]);
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) sums[r][v] = multiply_add(factor, values[v], sums[r][v]);
    }
  }
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) store_first(out + r * outputs + column + v * kLanes, sums[r][v], lanes);
  }
}

template <int R, int V>
void plain_rows(const RowMajor a, const RowMajor b, Index at, Index outputs, float* out) {
  for (; at + V * kLanes <= outputs; at += V * kLanes) plain_tile<R, V>(a, b, at, kLanes, out, outputs);
  for (; at < outputs; at += kLanes) plain_tile<R, 1>(a, b, at, lesser(kLanes, outputs - at), out, outputs);
}

constexpr int kTallRows = 6;

// So many `columns` of a whole number of tall tiles. Each strip of b is copied, and so stays in L1 whatever its stride.
void plain_block(const RowMajor a, Index rows, const RowMajor b, Index columns, Index outputs, float* out) {
  constexpr Index kWidth = 2 * kLanes, kTerms = 4096 / kWidth;
  alignas(64) float strip[kTerms * kWidth];
  for (Index first = 0; first < b.inputs; first += kTerms) {
    const Index terms = lesser(kTerms, b.inputs - first);
    for (Index column = 0; column < columns; column += kWidth) {
      for (Index term = 0; term < terms; ++term) {
        const float* from = b.values + (first + term) * b.stride + column;
        for (Index at = 0; at < kWidth; at += kLanes)
          store_first(strip + term * kWidth + at, load<Floats>(from + at), kLanes);
      }
      for (Index row = 0; row < rows; row += kTallRows) {
        plain_tile<kTallRows, 2>({a.values + row * a.stride + first, terms, a.stride}, {strip, terms, kWidth}, 0,
                                 kLanes, out + row * outputs + column, outputs, first);
      }
    }
  }
}

void multiply_plain(const RowMajor& a, Index rows, const RowMajor& b, Index outputs, float* out) {
  constexpr Index kLeastRows = 4 * kTallRows, kBlockRows = 16 * kTallRows;
  const auto from = [&](Index row) { return RowMajor{a.values + row * a.stride, a.inputs, a.stride}; };
  const auto finish = [&](Index row, Index end, Index column) {
    for (; row + 4 <= end; row += 4) plain_rows<4, 2>(from(row), b, column, outputs, out + row * outputs);
    for (; row < end; ++row) plain_rows<1, 4>(from(row), b, column, outputs, out + row * outputs);
  };
  const Index tall = rows < kLeastRows || !b.inputs ? 0 : rows - rows % kTallRows,
              wide = outputs - outputs % (2 * kLanes);
  for (Index row = 0; row < tall; row += kBlockRows) {
    plain_block(from(row), lesser(kBlockRows, tall - row), b, wide, outputs, out + row * outputs);
  }
  finish(0, tall, wide), finish(tall, rows, 0);
}

}  // namespace
}  // namespace leanlstm
