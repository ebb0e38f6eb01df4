#include "executor/affine.h"

#include <algorithm>

#include "executor/workspace.h"

namespace leanlstm {
namespace {

constexpr Index kChunkRows = 96;       // rows that share one pass over the weights
constexpr Index kSearchOutputs = 512;  // a preview's outputs are searched so many at a time, while they are in cache
// The bands of so many rows and outputs are merged while they are in cache. Shorter runs of stores would be slower.
constexpr Index kBandRows = 6, kBandOutputs = 16384;

// Each band may reach into a further panel at either end.
Index bands_stride(const Affine& affine) {
  return row_stride(std::min(kBandOutputs, affine.map.outputs()) +
                    2 * affine.bands.each.size() * kPanelVectors * affine.kernels->lanes);
}

}  // namespace

void AffineRunner::reserve(const Affine& affine, Index rows) {
  const Index lanes = affine.kernels->lanes, outputs = affine.map.outputs();
  chains_.reserve(affine.map, rows);
  if (affine.places) gathered_.reserve(rows * affine.map.inputs());
  if (outputs % lanes) last_panel_.reserve(outputs + rows * kPanelVectors * lanes);
  if (!affine.bands.empty()) band_.reserve(kBandRows * bands_stride(affine));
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
  const Bands& bands = affine.bands;
  const Index lanes = affine.kernels->lanes, panel_width = kPanelVectors * lanes, outputs = affine.map.outputs();
  const Index count = bands.each.size(), stride = bands_stride(affine);
  for (Index first = 0; first < outputs; first += kBandOutputs) {
    const Index end = std::min(outputs, first + kBandOutputs);
    const std::int32_t *before = bands.starts + first / lanes * count,
                       *after = bands.starts + ceil_div(end, lanes) * count;
    for (Index row = 0; row < rows; row += kBandRows) {
      const Index some = std::min(kBandRows, rows - row);
      Index offsets[kMostBands];
      for (Index band = 0, used = 0; band < count; ++band) {
        const Index first_panel = before[band] / panel_width, end_panel = ceil_div(after[band], panel_width);
        offsets[band] = used - first_panel * panel_width;
        used += (end_panel - first_panel) * panel_width;
        if (before[band] == after[band]) continue;
        chains_.aim_instead(bands.each[band].factor, row, some);
        chains_.finish(first_panel, end_panel, false, {bands.each[band].bias}, band_.data() + offsets[band], stride);
      }
      affine.kernels->merge({bands.sources, bands.starts, count, some, first, end, band_.data(), offsets, stride,
                             out + row * outputs, outputs});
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
