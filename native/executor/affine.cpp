#include "executor/affine.h"

#include <algorithm>

#include "executor/short_copies.h"
#include "executor/workspace.h"

namespace leanlstm {
namespace {

constexpr Index kChunkRows = 96;       // rows that share one pass over the weights
constexpr Index kSearchOutputs = 512;  // a preview's outputs are searched so many at a time, while they are in cache
constexpr Index kShortRow = 128;       // one row of so few outputs takes less time than sharing it out would
// The bands of so many rows and outputs are merged while they are in cache, and their weights stay there for all rows.
constexpr Index kBandRows = 6, kBandOutputs = 4096;

// Each band may reach into a further panel at either end.
Index bands_stride(const Affine& affine) {
  return row_stride(std::min(kBandOutputs, affine.map.outputs()) +
                    2 * affine.bands.each.size() * kPanelVectors * affine.kernels->lanes);
}

Index windows_stride(const Affine& affine) {
  return row_stride(affine.inputs / affine.group_count() + affine.kernels->lanes);
}

}  // namespace

void AffineRunner::reserve(const Affine& affine, const Rows& x) {
  const Index lanes = affine.kernels->lanes, outputs = affine.map.outputs(), rows = std::min(x.count(), kChunkRows);
  if (x.windows) taps_.reserve(x.windows->taps()), windows_.reserve(rows * windows_stride(affine));
  chains_.reserve(affine.map, rows);
  if (affine.places) gathered_.reserve(rows * affine.map.inputs());
  if (outputs / affine.group_count() % lanes) last_panel_.reserve(outputs + rows * kPanelVectors * lanes);
  if (!affine.bands.empty()) band_.reserve(kBandRows * bands_stride(affine));
  if (!affine.exact) return;
  peaks_stride_ = row_stride(ceil_div(outputs, lanes) + lanes);
  peaks_.reserve(rows * peaks_stride_);
  vectors_.reserve(peaks_stride_);
  values_.reserve(outputs + lanes);
  chosen_.reserve(outputs + lanes);
}

void AffineRunner::run(const Affine& affine, const Rows& x, float* y, Index first_row, Index end_row, Index first_panel,
                       Index end_panel, const Epilogue& epilogue) {
  const KernelMode mode;
  const Index outputs = affine.map.outputs();
  for (Index first = first_row; first < end_row; first += kChunkRows) {
    const Index rows = std::min(kChunkRows, end_row - first);
    float* out = y + first * outputs;
    for (Index group = 0; group < affine.group_count(); ++group) {
      const Chunk chunk = take(affine, {x, first, rows}, group);
      if (affine.exact) {
        preview(affine, chunk, out);
      } else if (!affine.bands.empty()) {
        write_bands(affine, rows, out);
      } else if (affine.groups.empty()) {
        // Every other step reads the weights backwards, and so begins with those that are still in cache.
        write(affine, affine.bias, rows, first_panel, end_panel, out, x.step & 1);
      } else {
        const auto& [factor, bias] = affine.groups[group];
        chains_.aim_instead(factor, 0, rows);
        write(affine, bias, rows, 0, panel_count(*affine.kernels, factor.outputs), out + group * factor.outputs);
      }
    }
    epilogue(first * outputs, (first + rows) * outputs);
  }
}

// Hands one group's inputs to the map, and returns them as it reads them.
AffineRunner::Chunk AffineRunner::take(const Affine& affine, Chunk chunk, Index group) {
  const bool gathers = affine.places && chunk.x.padded;
  chunk.x.data += group * (chunk.x.windows ? chunk.x.windows->group_stride : affine.map.inputs());
  if (chunk.x.windows) chunk = copy_windows(affine, chunk);
  if (gathers) chunk = gather(affine, chunk);
  const auto& [x, first, rows] = chunk;
  if (x.are_evenly_spaced()) {
    chains_.start_with(*affine.kernels, affine.map, x.at(first), x.inner_stride, rows);
  } else {
    chains_.start(*affine.kernels, affine.map);
    for (Index row = first, some; row < first + rows; row += some) {
      chains_.append(x.at(row), x.inner_stride, some = std::min(x.inner - row % x.inner, first + rows - row));
    }
  }
  if (x.step) chains_.expect_warm();
  chains_.advance();
  return chunk;
}

// Windows that lie in memory as rows already, as most along one axis do, are read where they are.
AffineRunner::Chunk AffineRunner::copy_windows(const Affine& affine, const Chunk& chunk) {
  const Windows& windows = *chunk.x.windows;
  Rows rows{windows_.data(), 1, chunk.rows, 0, windows_stride(affine)};
  windows.each_run(chunk.x.data, chunk.first, chunk.first + chunk.rows, taps_.data(), [&](WindowRun run, Index pixel) {
    const auto is_in_line = [&](const Tap& tap) { return tap.x - run.taps->x == tap.number * run.channels; };
    if (run.pixels == chunk.rows && run.count == windows.taps() &&
        std::all_of(run.taps, run.taps + run.count, is_in_line)) {
      rows.data = run.taps->x, rows.inner_stride = run.step;
      return;
    }
    run.out = windows_.data() + (pixel - chunk.first) * (run.out_stride = rows.inner_stride);
    affine.kernels->copy_windows(run, windows.taps());
  });
  return {rows, 0, chunk.rows};
}

AffineRunner::Chunk AffineRunner::gather(const Affine& affine, const Chunk& chunk) {
  const Index count = affine.map.inputs();
  for (Index row = 0; row < chunk.rows; ++row) {
    const float* theirs = chunk.x.at(chunk.first + row);
    for (Index at = 0; at < count; ++at) gathered_.data()[row * count + at] = theirs[affine.places[at]];
  }
  return {{gathered_.data(), 1, chunk.rows, 0, count}, 0, chunk.rows};
}

// The outputs of one group, or else all.
void AffineRunner::write(const Affine& affine, const float* bias, Index rows, Index first_panel, Index end_panel,
                         float* out, bool backwards) {
  const Index lanes = affine.kernels->lanes, panel_width = kPanelVectors * lanes;
  const Index stride = affine.map.outputs(), outputs = stride / affine.group_count();
  // Kernels write whole vectors, so a panel that ends within one goes by way of a buffer.
  const Index direct_end = outputs % lanes ? std::min(end_panel, outputs / panel_width) : end_panel;
  if (first_panel < direct_end) chains_.finish(first_panel, direct_end, backwards, {bias}, out, stride);
  if (direct_end == end_panel) return;
  const Index column = direct_end * panel_width;
  chains_.finish(direct_end, end_panel, false, {bias}, last_panel_.data(), panel_width);
  for (Index row = 0; row < rows; ++row) {
    copy_every(1, last_panel_.data() + row * panel_width + column, outputs - column, out + row * stride + column);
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

void AffineRunner::preview(const Affine& affine, const Chunk& chunk, float* out) {
  const Kernels& kernels = *affine.kernels;
  const Index outputs = affine.map.outputs(), rows = chunk.rows;
  for (Index first = 0; first < outputs; first += kSearchOutputs) {
    const Index end = std::min(outputs, first + kSearchOutputs);
    write(affine, affine.bias, rows, panel_count(kernels, first), panel_count(kernels, end), out);
    float* peaks = peaks_.data() + first / kernels.lanes;
    for (Index row = 0; row < rows; ++row) {
      kernels.note_peaks(out + row * outputs + first, end - first, peaks + row * peaks_stride_);
    }
  }
  for (Index row = 0; row < rows; ++row, out += outputs) {
    const Index count = kernels.select_largest({out, outputs, affine.exact, peaks_.data() + row * peaks_stride_,
                                                vectors_.data(), values_.data(), chosen_.data()});
    kernels.recompute(affine.matrix, affine.bias, chunk.x.at(chunk.first + row), chosen_.data(), count, out);
  }
}

void Affine::run(const Rows& x, float* y) const {
  Workspace::lend([&](Workspace& workspace) { run(x, y, workspace); });
}

void Affine::run(const Rows& x, float* y, Workspace& workspace, const Epilogue& epilogue) const {
  const Index rows = x.count(), outputs = map.outputs(), panels = panel_count(*kernels, outputs);
  if (rows == 0) return;
  if (rows == 1 && outputs <= kShortRow && rows < parallel_rows && is_plain() && groups.empty() && !x.windows) {
    const KernelMode mode;
    alignas(kLine) float whole[kShortRow];
    workspace.short_calls.apply(*kernels, map, x.data, 0, 1, bias, whole, 0, x.step & 1);
    return std::copy_n(whole, outputs, y), epilogue(0, outputs);
  }
  Team team(rows >= parallel_rows ? threads : 1);
  const bool is_one_piece = exact || !bands.empty() || !groups.empty() || panels < team.size();
  const bool by_rows = is_one_piece || team.size() == 1 || rows >= team.size() * kChunkRows;
  const Index parts = std::min(team.size(), by_rows ? rows : panels);

  std::vector<AffineRunner>& members = workspace.affines;
  if (Index(members.size()) < parts) members.resize(parts);
  for (Index part = 0; part < parts; ++part) members[part].reserve(*this, x);
  team.run(parts, [&](Index part) {
    AffineRunner& own = members[part];
    if (by_rows) return own.run(*this, x, y, rows * part / parts, rows * (part + 1) / parts, 0, panels, epilogue);
    own.run(*this, x, y, 0, rows, panels * part / parts, panels * (part + 1) / parts, {});
  });
  if (!by_rows) epilogue(0, rows * outputs);
}

}  // namespace leanlstm
