#include "executor/network.h"

#include <algorithm>

#include "executor/workspace.h"

namespace leanlstm {
namespace {

// Threads go first to directions and then to rows, neither of which wait for each other, and last to slices of units.
void run_layer(const Kernels& kernels, const std::vector<Cell>& layer, const CellShare& whole, Team& team,
               Workspace& workspace) {
  const Index cells = layer.size(), side_by_side = std::min(cells, team.size()), batch = whole.end_row;
  std::vector<CellShare>& shares = workspace.shares;
  Progress progress[kMaxThreads];
  shares.clear();
  for (Index index = 0; index < cells; ++index) {
    const Cell& cell = layer[index];
    const Index threads = team.size() / side_by_side;
    const Index groups = std::clamp<Index>(batch / cell.thread_rows, 1, threads);
    CellShare share = whole;
    share.cell = &cell;
    share.y.data += index * (share.y.cell_stride ? share.y.cell_stride : share.pads ? cell.h_width() : cell.outputs());
    share.h += index * batch * cell.h_width();
    share.c += index * batch * cell.c_width();
    if (share.memory) share.memory += index * batch * kDetectorFields * cell.memory_stride();
    const Index together = kernels.lanes * cell.groups_together(kernels.lanes);
    share.slices = std::min({threads / groups, cell.max_slices, ceil_div(cell.hidden, together)});
    for (Index group = 0; group < groups; ++group) {
      share.first_row = batch * group / groups;
      share.end_row = batch * (group + 1) / groups;
      share.progress = progress + shares.size();
      for (share.slice = 0; share.slice < share.slices; ++share.slice) {
        share.progress[share.slice].steps.store(0, std::memory_order_relaxed);
        shares.push_back(share);
      }
    }
  }
  std::vector<Recurrence>& own = workspace.recurrences;
  if (side_by_side < cells && !take_turns(shares[0], shares[1])) {
    for (const CellShare& share : shares) own[0].reserve(share), own[0].run(kernels, share, own[0]);
    return;
  }
  for (std::size_t at = 0; at < shares.size(); ++at) own[at].reserve(shares[at]);
  if (side_by_side < cells) return own[0].run_in_turn(kernels, shares[0], shares[1], own[1]);
  team.run(shares.size(), [&](Index at) { own[at].run(kernels, shares[at], own[at - shares[at].slice]); });
}

constexpr Index kShortSteps = 4;

bool is_short(const Network& network, const NetworkCall& call) {
  const auto is_plain = [](const std::vector<Cell>& layer) {
    const Cell& cell = layer[0];
    return layer.size() == 1 && cell.is_narrow() && cell.memo.empty() && !cell.places;
  };
  return call.attendance.batch == 1 && call.steps <= kShortSteps && !call.attendance.starts && !call.attendance.mask &&
         !network.spare_cells && std::all_of(network.layers.begin(), network.layers.end(), is_plain);
}

// A few steps of one row through narrow layers take less time than cutting them into shares, blocks and chunks would.
void run_short(const Network& network, const NetworkCall& call, ChainRunner& chains) {
  constexpr Index kStride = row_stride(kPanelVectors * kNarrowUnits);
  alignas(kLine) float sums[kShortSteps * kStride], between[kShortSteps * kNarrowUnits];
  const Kernels& kernels = *network.kernels;
  const KernelMode mode;
  Sequence x = call.x;
  float *h = call.h, *c = network.kind().has_c ? call.c : nullptr;
  for (const std::vector<Cell>& layer : network.layers) {
    const Cell& cell = layer[0];
    const Factor& recurrent = cell.recurrent.factors[0];
    const CellKernels& kind = kernels.cells[cell.kind - kKinds];
    chains.apply(kernels, cell.input, x.data, x.step_stride, call.steps, cell.bias, sums, kStride);
    x = &layer == &network.layers.back() ? call.y : Sequence{between, kNarrowUnits, 0};
    const RowSteps row{&recurrent,
                       cell.recurrent_bias,
                       call.steps,
                       cell.hidden,
                       cell.reverse,
                       {sums, kStride},
                       h,
                       c,
                       x.data,
                       x.step_stride,
                       kernels.row_product(recurrent)};
    (cell.fast_activations ? kind.fast : kind.exact).run_rows(&row, 1);
    h += cell.hidden, c += c ? cell.hidden : 0;
  }
}

}  // namespace

Index Network::cells() const {
  Index count = spare_cells;
  for (const auto& layer : layers) count += layer.size();
  return count;
}

void Network::run(const NetworkCall& call) const {
  Workspace::lend([&](Workspace& workspace) { run(call, workspace); });
}

void Network::run(const NetworkCall& call, Workspace& workspace) const {
  const Index batch = call.attendance.batch;
  if (call.steps == 0 || batch == 0) return;
  if (is_short(*this, call)) return run_short(*this, call, workspace.short_calls);
  Team team(call.steps * batch >= parallel_rows ? threads : 1);
  const Index shares = std::max(team.size(), kRowsInTurn);
  if (Index(workspace.recurrences.size()) < shares) workspace.recurrences.resize(shares);

  const Index rows = cells() * batch, spare_rows = spare_cells * batch;
  std::fill_n(call.h + (rows - spare_rows) * h_width(), spare_rows * h_width(), 0.0f);
  std::fill_n(call.c + (rows - spare_rows) * c_width(), spare_rows * c_width(), 0.0f);

  float* memory = call.memory;
  const auto is_dynamic = [](auto& layer) { return !layer.front().lower.empty() || !layer.back().lower.empty(); };
  if (!memory && std::any_of(layers.begin(), layers.end(), is_dynamic)) {
    workspace.detectors.reserve(rows * memory_per_row());
    std::fill_n(memory = workspace.detectors.data(), rows * memory_per_row(), 0.0f);
  }

  const bool looks_ahead = std::any_of(layers.begin(), layers.end(), [](auto& layer) { return layer.back().reverse; });
  const Index spans = looks_ahead ? 1 : ceil_div(call.steps, std::max<Index>(1, span_rows / batch));
  const Index span = ceil_div(call.steps, spans);
  for (Index first = 0; first < call.steps; first += span) {
    CellShare whole{};
    whole.attendance = call.attendance;
    whole.first_step = first;
    whole.end_step = std::min(call.steps, first + span);
    whole.end_row = batch;
    whole.h = call.h;
    whole.c = call.c;
    whole.memory = memory;
    whole.x = call.x;
    for (std::size_t index = 0; index < layers.size(); ++index) {
      const Index cells = layers[index].size(), stride = round_up(cells * layers[index][0].passed_on(), kLine / 4);
      whole.y = call.y;
      whole.pads = index + 1 == layers.size() && call.pads;
      if (index + 1 < layers.size()) {
        Buffer<float>& buffer = workspace.between_layers[index % 2];
        buffer.reserve((spans == 1 ? call.steps * batch : std::max(span_rows, batch)) * stride);
        whole.y = {buffer.data(), batch * stride, stride, first};
      }
      run_layer(*kernels, layers[index], whole, team, workspace);
      whole.x = whole.y;
      whole.h += cells * batch * h_width();
      whole.c += cells * batch * c_width();
      if (memory) whole.memory += cells * batch * memory_per_row();
    }
  }
}

}  // namespace leanlstm
