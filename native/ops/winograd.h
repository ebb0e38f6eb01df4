// The two transforms of Winograd's F(4 x 4, 3 x 3), at the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2016).
#pragma once

#include "ops/elementwise.h"

namespace leanlstm {
namespace {

template <class Read, class Write>
LEANLSTM_INLINE void to_points(const Read& read, const Write& write) {
  const Floats a = read(0), b = read(1), c = read(2), d = read(3), e = read(4), f = read(5);
  const Floats even = multiply_add(c, splat(-4), e), odd = multiply_add(b, splat(-4), d), near = e - c, far = d - b;
  write(0, multiply_add(a - c, splat(4), near));
  write(1, even + odd), write(2, even - odd);
  write(3, multiply_add(far, splat(2), near)), write(4, multiply_add(far, splat(-2), near));
  write(5, multiply_add(far, splat(-4), f - d));
}

template <class Read, class Write>
LEANLSTM_INLINE void from_points(const Read& read, const Write& write) {
  const Floats b = read(1), c = read(2), d = read(3), e = read(4);
  const Floats near_sum = b + c, near = b - c, far_sum = d + e, far = d - e;
  write(0, read(0) + near_sum + far_sum);
  write(1, multiply_add(far, splat(2), near));
  write(2, multiply_add(far_sum, splat(4), near_sum));
  write(3, multiply_add(far, splat(8), near + read(5)));
}

void patch_to_points(const float* const* pixels, Index channels, float* points, Index stride) {
  for (Index at = 0; at < channels; at += kLanes) {
    const Index lanes = lesser(kLanes, channels - at);
    Floats half[kPatch][kPatch];
    for (Index column = 0; column < kPatch; ++column) {
      to_points([&](int row) { return read_some({pixels[row * kPatch + column], 1}, at, lanes); },
                [&](int row, Floats x) { half[row][column] = x; });
    }
    for (Index row = 0; row < kPatch; ++row) {
      to_points([&](int column) { return half[row][column]; },
                [&](int column, Floats x) { store(points + (row * kPatch + column) * stride + at, x); });
    }
  }
}

void points_to_patch(const float* points, Index stride, const float* bias, Index channels, float* const* pixels) {
  for (Index at = 0; at < channels; at += kLanes) {
    const Index lanes = lesser(kLanes, channels - at);
    const Floats added = bias ? load<Floats>(bias + at) : Floats{};
    Floats half[kPatchOutputs][kPatch];
    for (Index column = 0; column < kPatch; ++column) {
      from_points([&](int row) { return load<Floats>(points + (row * kPatch + column) * stride + at); },
                  [&](int row, Floats x) { half[row][column] = x; });
    }
    for (Index row = 0; row < kPatchOutputs; ++row) {
      from_points(
          [&](int column) { return half[row][column]; },
          [&](int column, Floats x) { store_first(pixels[row * kPatchOutputs + column] + at, x + added, lanes); });
    }
  }
}

}  // namespace
}  // namespace leanlstm
