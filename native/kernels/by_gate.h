// The last two factors of a CP decomposition. A row is spread into four, one scaled for each gate, and each vector of
// the shared matrix is then loaded once for all four.
#pragma once

#include "kernels/formats.h"

namespace leanlstm {
namespace {

void spread_row(const float* row, const float* diagonals, Index count, float* out, Index out_stride) {
  const Index padded = (count + kLanes - 1) / kLanes * kLanes;
  for (Index at = 0; at < count; at += kLanes) {
    const Floats x = at + kLanes <= count ? load<Floats>(row + at) : load_first(row + at, count - at);
    LEANLSTM_UNROLLED(int gate = 0; gate < kGates; ++gate) {
      store(out + gate * out_stride + at, x * load<Floats>(diagonals + gate * padded + at));
    }
  }
}

// The four gates of one row, for N panels. `Whole` is false for a last panel of fewer units than lanes.
template <class Format, int N, bool Whole>
void gate_tile(const Product& given, Index terms, Index first_panel, Index row) {
  const Product p = given;
  const Index panel_bytes = terms * Format::kVectorBytes;
  const char* w = static_cast<const char*>(p.factor->weights) + first_panel * panel_bytes;
  const char* x = static_cast<const char*>(p.operand.data) + kGates * row * p.operand.stride;
  typename Format::Sum sums[kGates][N];
  LEANLSTM_UNROLLED(int gate = 0; gate < kGates; ++gate) {
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n)
    sums[gate][n] = first_sum<Format>(p.factor->starts, (first_panel + n) * kLanes);
  }
  for (Index left = terms; left > 0; --left, x += 4, w += Format::kVectorBytes) {
    decltype(Format::weights(w)) loaded[N];
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n) loaded[n] = Format::weights(w + n * panel_bytes);
    LEANLSTM_UNROLLED(int gate = 0; gate < kGates; ++gate) {
      const auto input = Format::input(x + gate * p.operand.stride);
      LEANLSTM_UNROLLED(int n = 0; n < N; ++n) sums[gate][n] = Format::add(sums[gate][n], loaded[n], input);
    }
  }

  const Index units = Whole ? kLanes : p.factor->outputs / kGates % kLanes;
  const float* addend = opaque(addend_of(p, row) + first_panel * kPanelWidth);
  const float* scales = Format::kInteger ? opaque(p.factor->scales + first_panel * kLanes) : addend;
  float* out = opaque(p.out + row * p.out_stride + first_panel * kPanelWidth);
  LEANLSTM_UNROLLED(int gate = 0; gate < kGates; ++gate) {
    const Floats scale = row_scale<Format>(p.operand, kGates * row + gate);
    LEANLSTM_UNROLLED(int n = 0; n < N; ++n) {
      const Index at = n * kPanelWidth + gate * units;
      const Floats added = Whole ? load<Floats>(addend + at) : load_first(addend + at, units);
      const Floats result = finished(sums[gate][n], scales + n * kLanes, scale, added);
      __builtin_memcpy(out + at, &result, units * sizeof(float));
    }
  }
}

template <class Format>
void multiply_by_gate(const Product& p) {
  constexpr int kWide = kLanes == 16 ? 4 : 2;  // as many as the registers hold
  const Index terms = term_count<Format>(*p.factor), end = lesser(p.end_panel, p.factor->outputs / kPanelWidth);
  for (Index left = end - p.first_panel; left > 0;) {
    const Index count = left >= kWide ? kWide : 1;
    const Index first = p.backwards ? p.first_panel + left - count : end - left;
    const auto apply = count == 1 ? gate_tile<Format, 1, true> : gate_tile<Format, kWide, true>;
    for (Index row = 0; row < p.rows; ++row) apply(p, terms, first, row);
    left -= count;
  }
  if (end == p.end_panel) return;
  for (Index row = 0; row < p.rows; ++row) gate_tile<Format, 1, false>(p, terms, end, row);
}

}  // namespace
}  // namespace leanlstm
