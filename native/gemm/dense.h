// Matrix products, as register tiles over packed panels.
//
// The order in which one output's terms are added depends on the factor's shape alone. A row therefore gets the same
// bits whatever the batch, the chunking or the number of threads.
#pragma once

#include "gemm/formats.h"

namespace leanlstm {
namespace {

template <class Format>
constexpr Layout kDenseLayout{kLanes, false, kPanelWidth, kTermInputs<Format>, kTermInputs<Format>};

struct Panel {
  const char* weights;
  Index terms, bytes;  // of a panel of full width
  Index column;
};

// R rows by V vectors; more than four vectors span two panels. Meanwhile it fetches a line a term from `ahead`.
template <class Format, int R, int V>
LEANLSTM_INLINE void tile(const Product& p, const Panel& panel, Index row, const char* ahead) {
  // A narrow panel has too few sums to hide the multiplier's latency, so alternate terms go to separate ones.
  constexpr int kChains = Format::kInteger && R == 1 ? (V <= 2 ? 4 : V <= 4 ? 2 : 1) : V == 1 ? 4 : V == 2 ? 2 : 1;
  constexpr Index kTermBytes = (V < kPanelVectors ? V : kPanelVectors) * Format::kVectorBytes;
  typename Format::Sum sums[kChains][R][V] = {};
  const std::int32_t* starts = Format::kInteger ? opaque(p.factor->starts + panel.column) : nullptr;
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) sums[0][r][v] = first_sum<Format>(starts, v * kLanes);
  }
  const Index x_stride = kIsTransposed<Format> ? 4 : p.operand.stride;
  const Index term_stride = kIsTransposed<Format> ? p.operand.stride : 4, panel_bytes = panel.bytes;
  const char* x = static_cast<const char*>(p.operand.data) + row * x_stride;
  const char* w = panel.weights;
  if constexpr (kIsTransposed<Format>) {  // it adds to a whole matrix of gradients, which is seldom in cache
    LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
      LEANLSTM_UNROLLED(int at = 0; at < V * kLanes; at += kLine / 4)
      __builtin_prefetch(p.out + (row + r) * p.out_stride + panel.column + at);
    }
  }

  const auto add_term = [&](int chain) __attribute__((always_inline)) {
    const auto weights = [&](int v) __attribute__((always_inline)) {
      return Format::weights(w + v / kPanelVectors * panel_bytes + v % kPanelVectors * Format::kVectorBytes);
    };
    // Whichever side is smaller stays in registers while the other passes by.
    if constexpr (R < V) {
      decltype(Format::input(x)) inputs[R];
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r) inputs[r] = Format::input(x + r * x_stride);
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
        const auto loaded = R > 1 ? in_register(weights(v)) : weights(v);
        LEANLSTM_UNROLLED(int r = 0; r < R; ++r) sums[chain][r][v] = Format::add(sums[chain][r][v], loaded, inputs[r]);
      }
    } else {
      decltype(weights(0)) loaded[V];
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) loaded[v] = R > 1 && V <= 2 ? in_register(weights(v)) : weights(v);
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
        const auto input = Format::input(x + r * x_stride);
        LEANLSTM_UNROLLED(int v = 0; v < V; ++v) sums[chain][r][v] = Format::add(sums[chain][r][v], loaded[v], input);
      }
    }
    if constexpr (R > 1 && V == kPanelVectors) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += Format::kVectorBytes;
    }
    if constexpr (kIsTransposed<Format>) __builtin_prefetch(x + kLine, 0, 2);  // too far apart for the CPU to foresee
    x += term_stride;
    w += kTermBytes;
  };

  for (Index left = panel.terms / kChains; left > 0; --left) {
    LEANLSTM_UNROLLED(int chain = 0; chain < kChains; ++chain) add_term(chain);
  }
  if constexpr (kChains > 1) {
    for (Index left = panel.terms % kChains; left > 0; --left) add_term(0);
  }
  const Product local = p;  // or every store would make the compiler read `p` again
  const float* scales = Format::kInteger ? opaque(p.factor->scales + panel.column) : kNoAddend;
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    typename Format::Sum total[V];
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      total[v] = sums[0][r][v];
      LEANLSTM_UNROLLED(int chain = 1; chain < kChains; ++chain) total[v] = joined(total[v], sums[chain][r][v]);
    }
    finish_row<Format, V>(local, scales, row + r, panel.column, total);
  }
}

template <class Format, int R, int V>
LEANLSTM_INLINE void tile_of(Index rows, const Product& p, const Panel& panel, Index row, const char* ahead) {
  if (rows == R) return tile<Format, R, V>(p, panel, row, ahead);
  if constexpr (R > 1) tile_of<Format, R - 1, V>(rows, p, panel, row, ahead);
}

// All rows with one panel. The first four tiles each fetch a quarter of the next panel, which is then in cache.
template <class Format, int V>
void panel_product(const Product& p, const Panel& panel) {
  constexpr int kRows = Format::kInteger ? kIntRows : kFloatRows;
  const char* next = panel.weights + (p.backwards ? -panel.bytes : panel.bytes);
  for (Index row = 0, index = 0; row < p.rows; ++index) {
    const Index left = p.rows - row;
    // The last two tiles share their rows evenly, as a tile of one or two rows waits on its loads.
    const Index rows = left <= kRows ? left : left < 2 * kRows ? (left + 1) / 2 : kRows;
    const char* ahead = index < kPanelVectors ? next + index * (panel.bytes / kPanelVectors) : panel.weights;
    tile_of<Format, kRows, V>(rows, p, panel, row, ahead);
    row += rows;
  }
}

// One row with `pairs` times two whole panels: it needs the sums of two to hide the latency.
template <class Format>
__attribute__((noinline)) void row_product(const Product& given, Panel panel, Index pairs) {
  const Product p = given;
  const Index panels = p.backwards ? -2 : 2;
  for (; pairs > 0; --pairs, panel.weights += panels * panel.bytes, panel.column += panels * kPanelWidth) {
    tile<Format, 1, 2 * kPanelVectors>(p, panel, 0, nullptr);
  }
}

template <class Format>
void multiply_dense(const Product& p) {
  const Factor& factor = *p.factor;
  const Index terms = term_count<Format>(factor);
  const Index bytes = terms * kPanelVectors * Format::kVectorBytes;
  const Index vectors = (factor.outputs + kLanes - 1) / kLanes;
  const auto panel = [&](Index index) {
    return Panel{static_cast<const char*>(factor.weights) + index * bytes, terms, bytes, index * kPanelWidth};
  };

  const Index end = lesser(p.end_panel, vectors / kPanelVectors);
  const Index pairs = p.rows == 1 && end > p.first_panel ? (end - p.first_panel) / 2 : 0;
  if (pairs) row_product<Format>(p, panel(p.backwards ? end - 2 : p.first_panel), pairs);
  for (Index left = end - p.first_panel - 2 * pairs; left > 0; --left) {
    panel_product<Format, kPanelVectors>(p, panel(p.backwards ? p.first_panel + left - 1 : end - left));
  }
  if (end == p.end_panel) return;
  switch (vectors % kPanelVectors) {
    case 1:
      return panel_product<Format, 1>(p, panel(end));
    case 2:
      return panel_product<Format, 2>(p, panel(end));
    case 3:
      return panel_product<Format, 3>(p, panel(end));
  }
}

}  // namespace
}  // namespace leanlstm
