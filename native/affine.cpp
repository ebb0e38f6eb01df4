#include "affine.h"

#include <algorithm>

#include "pool.h"

namespace leanlstm {
namespace {

constexpr Index kChunkRows = 96;  // rows that share one pass over the weights

struct Member {
  ChainRunner chains;
  Buffer<float> last_panel;
};

void run_part(const Affine& affine, const Rows& x, float* y, Index first_row, Index end_row, Index first_panel,
              Index end_panel, Member& member) {
  const Kernels& kernels = *affine.kernels;
  const KernelMode mode;
  const Index outputs = affine.map.outputs(), panel_width = kPanelVectors * kernels.lanes;
  // Kernels write whole vectors, so a panel that ends within one goes by way of a buffer.
  const Index direct_end = outputs % kernels.lanes ? std::min(end_panel, outputs / panel_width) : end_panel;
  for (Index first = first_row; first < end_row; first += kChunkRows) {
    const Index rows = std::min(kChunkRows, end_row - first);
    member.chains.start(kernels, affine.map);
    for (Index row = first; row < first + rows; ++row) member.chains.append(x.at(row), 0, 1);
    member.chains.advance();
    float* out = y + first * outputs;
    member.chains.finish(first_panel, direct_end, false, affine.bias, 0, out, outputs);
    if (direct_end == end_panel) continue;
    const Index column = direct_end * panel_width;
    float* buffer = member.last_panel.data();
    member.chains.finish(direct_end, end_panel, false, affine.bias, 0, buffer, panel_width);
    for (Index row = 0; row < rows; ++row) {
      std::copy_n(buffer + row * panel_width + column, outputs - column, out + row * outputs + column);
    }
  }
}

}  // namespace

void Affine::run(const Rows& x, float* y) const {
  const Index rows = x.count(), panels = panel_count(*kernels, map.outputs());
  if (rows == 0) return;
  Team team(rows >= parallel_rows ? threads : 1);
  const bool by_rows = rows >= team.size() * kChunkRows || panels < team.size();
  const Index parts = std::min(team.size(), by_rows ? rows : panels);

  static thread_local std::vector<Member> own_members;
  std::vector<Member>& members = own_members;
  if (Index(members.size()) < parts) members.resize(parts);
  for (Index part = 0; part < parts; ++part) {
    members[part].chains.reserve(map, std::min(rows, kChunkRows));
    members[part].last_panel.reserve((panels + kChunkRows) * kPanelVectors * kernels->lanes);
  }
  team.run(parts, [&](Index part) {
    if (by_rows) return run_part(*this, x, y, rows * part / parts, rows * (part + 1) / parts, 0, panels, members[part]);
    run_part(*this, x, y, 0, rows, panels * part / parts, panels * (part + 1) / parts, members[part]);
  });
}

}  // namespace leanlstm
