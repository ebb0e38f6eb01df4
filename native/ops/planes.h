// A convolution whose vectors run along the pixels of each channel, so that none is idle however few the outputs.
#pragma once

#include "ops/elementwise.h"

namespace leanlstm {
namespace {

// R outputs by V vectors of pixels at a time.
template <int R, int V>
void plane_rows(const PlaneProduct p, Index output, Index first, Index end) {
  for (Index pixel = first; pixel < end; pixel += V * kLanes) {
    Floats sums[R][V];
    LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) sums[r][v] = splat(p.filter.bias ? p.filter.bias[output + r] : 0);
    }
    const float* weights = p.filter.weights + output;
    for (Index term = 0; term < p.terms; ++term, weights += p.filter.stride) {
      const float* x = p.x + p.offsets[term] + pixel;
      Floats values[V];
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) values[v] = in_register(load<Floats>(x + v * kLanes));
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
        const Floats weight = splat(weights[r]);
        LEANLSTM_UNROLLED(int v = 0; v < V; ++v) sums[r][v] = multiply_add(weight, values[v], sums[r][v]);
      }
    }
    LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v)
      store(p.out + (output + r) * p.out_stride + pixel + v * kLanes, sums[r][v]);
    }
  }
}

void multiply_planes(const PlaneProduct& p) {
  const Index step = p.outputs > 4 ? kPlaneVectors * kLanes : p.pixels;  // whose inputs stay in cache for all outputs
  for (Index first = 0; first < p.pixels; first += step) {
    const Index end = lesser(first + step, p.pixels);
    for (Index output = 0, rows; output < p.outputs; output += rows) {
      const Index left = p.outputs - output;
      rows = left == 5 || left == 6 ? 3 : lesser(left, 4);
      constexpr decltype(&plane_rows<1, 6>) kByRows[] = {plane_rows<1, 6>, plane_rows<2, 3>, plane_rows<3, 3>,
                                                         plane_rows<4, 3>};
      kByRows[rows - 1](p, output, first, end);
    }
  }
}

}  // namespace
}  // namespace leanlstm
