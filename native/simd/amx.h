// AVX-512, and the AMX matrix unit for int8 products of many rows. Both read the same packed weights.
#pragma once

#include "simd/avx512.h"

#define LEANLSTM_MATRIX_UNIT

namespace leanlstm {
namespace {

constexpr Index kMatrixUnitRows = 5;  // fewer rows are as quick in vector registers

void claim_matrix_unit() {
  struct alignas(kLine) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t bytes[16];
    std::uint8_t rows[16];
  };
  static const Shapes shapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

void release_matrix_unit() { _tile_release(); }

// The integer sums of 16 rows with one panel of V vectors, over `lines` cache lines of inputs.
template <int V>
LEANLSTM_INLINE void matrix_unit_sums(const char* x, Index x_stride, const char* weights, Index lines,
                                      Ints (&sums)[kTileRows][kPanelVectors]) {
  constexpr Index stride = V * kLine;
  asm volatile("" : : : "memory");  // GCC's tile loads do not declare that they read memory
  _tile_zero(0);
  if (V > 1) _tile_zero(1);
  if (V > 2) _tile_zero(2);
  if (V > 3) _tile_zero(3);
  for (Index line = 0; line < lines; ++line, x += kLine, weights += kTileRows * stride) {
    _tile_loadd(4, x, x_stride);
    _tile_loadd(5, weights, stride);
    _tile_dpbsud(0, 4, 5);
    if (V > 1) {
      _tile_loadd(6, weights + kLine, stride);
      _tile_dpbsud(1, 4, 6);
    }
    if (V > 2) {
      _tile_loadd(7, weights + 2 * kLine, stride);
      _tile_dpbsud(2, 4, 7);
    }
    if (V > 3) {
      _tile_loadd(5, weights + 3 * kLine, stride);
      _tile_dpbsud(3, 4, 5);
    }
  }
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  if (V > 1) _tile_stored(1, &sums[0][1], sizeof sums[0]);
  if (V > 2) _tile_stored(2, &sums[0][2], sizeof sums[0]);
  if (V > 3) _tile_stored(3, &sums[0][3], sizeof sums[0]);
}

}  // namespace
}  // namespace leanlstm
