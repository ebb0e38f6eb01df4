#include "executor/affine.h"

#include <algorithm>

#include "executor/workspace.h"

namespace leanlstm {
namespace {

constexpr Index kChunkRows = 96;       // rows that share one pass over the weights
constexpr Index kSearchOutputs = 512;  // a preview's outputs are searched so many at a time, while they are in cache
constexpr Index kBandRows = 6;         // all bands are written for so many rows before the next, likewise

Index widest_band(const Affine& affine) {
  Index widest = 0;
  for (const Band& band : affine.bands) widest = std::max(widest, band.outputs ? band.factor.outputs : 0);
  return widest;
}

}  // namespace

void AffineRunner::reserve(const Affine& affine, Index rows) {
  const Index lanes = affine.kernels->lanes, outputs = affine.map.outputs();
  chains_.reserve(affine.map, rows);
  if (affine.places) gathered_.reserve(rows * affine.map.inputs());
  if (outputs % lanes) last_panel_.reserve(outputs + rows * kPanelVectors * lanes);
  if (!affine.bands.empty()) band_.reserve(kBandRows * row_stride(widest_band(affine)));
  if (!affine.exact) return;
  peaks_stride_ = row_stride(ceil_div(outputs, lanes) + lanes);
  peaks_.reserve(rows * peaks_stride_);
  vectors_.reserve(peaks_stride_);
  values_.reserve(outputs + lanes);
  chosen_.reserve(outputs + lanes);
}

void AffineRunner::run(const Affine& affine, const Rows& x, float* y, Index first_row, Index end_row, Index first_panel,
                       Index end_panel) {
  const KernelMode mode;
  const bool gathers = affine.places && x.padded;
  for (Index first = first_row; first < end_row; first += kChunkRows) {
    const Index rows = std::min(kChunkRows, end_row - first);
    chains_.start(*affine.kernels, affine.map);
    const Rows read = gathers ? gather(affine, x, first, rows) : x;
    const Index start = gathers ? 0 : first;
    for (Index row = start; row < start + rows; ++row) chains_.append(read.at(row), 0, 1);
    chains_.advance();
    float* out = y + first * affine.map.outputs();
    if (affine.exact) {
      preview(affine, read, start, rows, out);
    } else {
      affine.bands.empty() ? write(affine, rows, first_panel, end_panel, out) : write_bands(affine, rows, out);
    }
  }
}

Rows AffineRunner::gather(const Affine& affine, const Rows& x, Index first_row, Index rows) {
  const Index count = affine.map.inputs();
  for (Index row = 0; row < rows; ++row) {
    const float* theirs = x.at(first_row + row);
    for (Index at = 0; at < count; ++at) gathered_.data()[row * count + at] = theirs[affine.places[at]];
  }
  return {gathered_.data(), 1, rows, 0, count};
}

void AffineRunner::write(const Affine& affine, Index rows, Index first_panel, Index end_panel, float* out) {
  const Index lanes = affine.kernels->lanes, outputs = affine.map.outputs(), panel_width = kPanelVectors * lanes;
  // Kernels write whole vectors, so a panel that ends within one goes by way of a buffer.
  const Index direct_end = outputs % lanes ? std::min(end_panel, outputs / panel_width) : end_panel;
  chains_.finish(first_panel, direct_end, false, {affine.bias}, out, outputs);
  if (direct_end == end_panel) return;
  const Index column = direct_end * panel_width;
  chains_.finish(direct_end, end_panel, false, {affine.bias}, last_panel_.data(), panel_width);
  for (Index row = 0; row < rows; ++row) {
    std::copy_n(last_panel_.data() + row * panel_width + column, outputs - column, out + row * outputs + column);
  }
}

void AffineRunner::write_bands(const Affine& affine, Index rows, float* out) {
  const Index outputs = affine.map.outputs();
  for (Index first = 0; first < rows; first += kBandRows, out += kBandRows * outputs) {
    const Index count = std::min(kBandRows, rows - first);
    for (const Band& band : affine.bands) {
      const Index size = band.factor.outputs, panels = panel_count(*affine.kernels, size), stride = row_stride(size);
      chains_.aim_instead(band.factor, first, count);
      if (!band.outputs) {
        write(affine, count, 0, panels, out);
        continue;
      }
      chains_.finish(0, panels, false, {band.bias}, band_.data(), stride);
      for (Index row = 0; row < count; ++row) {
        const float* from = band_.data() + row * stride;
        const std::int32_t* places = band.outputs;
        float* to = out + row * outputs;
#pragma GCC unroll 8
        for (Index at = 0; at < size; ++at) to[places[at]] = from[at];
      }
    }
  }
}

void AffineRunner::preview(const Affine& affine, const Rows& x, Index first_row, Index rows, float* out) {
  const Kernels& kernels = *affine.kernels;
  const Index outputs = affine.map.outputs();
  for (Index first = 0; first < outputs; first += kSearchOutputs) {
    const Index end = std::min(outputs, first + kSearchOutputs);
    write(affine, rows, panel_count(kernels, first), panel_count(kernels, end), out);
    float* peaks = peaks_.data() + first / kernels.lanes;
    for (Index row = 0; row < rows; ++row) {
      kernels.note_peaks(out + row * outputs + first, end - first, peaks + row * peaks_stride_);
    }
  }
  for (Index row = 0; row < rows; ++row, out += outputs) {
    const Index count = kernels.select_largest({out, outputs, affine.exact, peaks_.data() + row * peaks_stride_,
                                                vectors_.data(), values_.data(), chosen_.data()});
    kernels.recompute(affine.matrix, affine.bias, x.at(first_row + row), chosen_.data(), count, out);
  }
}

void Affine::run(const Rows& x, float* y) const {
  Workspace::lend([&](Workspace& workspace) { run(x, y, workspace); });
}

void Affine::run(const Rows& x, float* y, Workspace& workspace) const {
  const Index rows = x.count(), panels = panel_count(*kernels, map.outputs());
  if (rows == 0) return;
  Team team(rows >= parallel_rows ? threads : 1);
  const bool by_rows = exact || !bands.empty() || rows >= team.size() * kChunkRows || panels < team.size();
  const Index parts = std::min(team.size(), by_rows ? rows : panels);

  std::vector<AffineRunner>& members = workspace.affines;
  if (Index(members.size()) < parts) members.resize(parts);
  for (Index part = 0; part < parts; ++part) members[part].reserve(*this, std::min(rows, kChunkRows));
  team.run(parts, [&](Index part) {
    if (by_rows) return members[part].run(*this, x, y, rows * part / parts, rows * (part + 1) / parts, 0, panels);
    members[part].run(*this, x, y, 0, rows, panels * part / parts, panels * (part + 1) / parts);
  });
}

}  // namespace leanlstm
