// The last two factors of a CP decomposition. A row is spread into one for each gate, and each vector of the
// shared matrix is then loaded once for all of them.
#pragma once

#include "gemm/formats.h"

namespace leanlstm {
namespace {

template <class Format>
constexpr Layout kCpLayout{kLanes, false, kLanes, kTermInputs<Format>, kTermInputs<Format>};

void spread_row(const float* row, const Factor& factor, float* out, Index out_stride) {
  const Index count = factor.inputs, gates = factor.gates;
  const float* diagonals = factor.diagonals;
  const Index padded = (count + kLanes - 1) / kLanes * kLanes;
  for (Index at = 0; at < count; at += kLanes) {
    const Floats x = at + kLanes <= count ? load<Floats>(row + at) : load_first(row + at, count - at);
    for (Index gate = 0; gate < gates; ++gate) {
      store(out + gate * out_stride + at, x * load<Floats>(diagonals + gate * padded + at));
    }
  }
}

// The G gates of one row, for N groups. `Whole` is false for a last group of fewer units than lanes.
template <class Format, int G, int N, bool Whole>
void gate_tile(const Product& given, Index terms, Index first_group, Index row) {
  const Product p = given;
  const Index panel_bytes = terms * Format::kVectorBytes;
  const char* w = static_cast<const char*>(p.factor->weights) + first_group * panel_bytes;
  const char* x = static_cast<const char*>(p.operand.data) + G * row * p.operand.stride;
  typename Format::Sum sums[G][N];
  LEANLSTM_UNROLLED(int gate = 0; gate < G; ++gate) {
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n)
    sums[gate][n] = first_sum<Format>(p.factor->starts, (first_group + n) * kLanes);
  }
  for (Index left = terms; left > 0; --left, x += 4, w += Format::kVectorBytes) {
    decltype(Format::weights(w)) loaded[N];
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n) loaded[n] = Format::weights(w + n * panel_bytes);
    LEANLSTM_UNROLLED(int gate = 0; gate < G; ++gate) {
      const auto input = Format::input(x + gate * p.operand.stride);
      LEANLSTM_UNROLLED(int n = 0; n < N; ++n) sums[gate][n] = Format::add(sums[gate][n], loaded[n], input);
    }
  }

  const Index units = Whole ? kLanes : p.factor->outputs / G % kLanes;
  const float* addend = opaque(addend_of(p, row) + first_group * G * kLanes);
  const float* scales = Format::kInteger ? opaque(p.factor->scales + first_group * kLanes) : addend;
  float* out = opaque(p.out + row * p.out_stride + first_group * G * kLanes);
  LEANLSTM_UNROLLED(int gate = 0; gate < G; ++gate) {
    const Floats scale = row_scale<Format>(p.operand, G * row + gate);
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n) {
      const Index at = n * G * kLanes + gate * units;
      const Floats added = Whole ? load<Floats>(addend + at) : load_first(addend + at, units);
      const Floats result = finished(sums[gate][n], scales + n * kLanes, scale, added);
      __builtin_memcpy(out + at, &result, units * sizeof(float));
    }
  }
}

template <class Format, int G = 4>
void multiply_by_gate(const Product& p) {
  if constexpr (G > 1) {
    if (p.factor->gates < G) return multiply_by_gate<Format, G - 1>(p);
  }
  constexpr int kWide = kLanes == 16 ? 4 : 2;  // as many as the registers hold
  const Groups groups = groups_of(p, G);
  const Index terms = term_count<Format>(*p.factor), end = lesser(groups.end, p.factor->outputs / (G * kLanes));
  for (Index left = end - groups.first; left > 0;) {
    const Index count = left >= kWide ? kWide : 1;
    const Index first = p.backwards ? groups.first + left - count : end - left;
    const auto apply = count == 1 ? gate_tile<Format, G, 1, true> : gate_tile<Format, G, kWide, true>;
    for (Index row = 0; row < p.rows; ++row) apply(p, terms, first, row);
    left -= count;
  }
  if (end == groups.end) return;
  for (Index row = 0; row < p.rows; ++row) gate_tile<Format, G, 1, false>(p, terms, end, row);
}

}  // namespace
}  // namespace leanlstm
