#include "packer/parts.h"

#include <numeric>

#include "packer/schedule.h"

namespace leanlstm {
namespace {

constexpr Index kSlotsPerEntry = 2;  // of a memo; at half full, a search looks at two or three slots

// The factors of `map` from `first` on, but for the `left` last.
Chain chain_of(Packer& packer, const stored::Map& map, Gates gates = {}, std::size_t first = 0, std::size_t left = 0) {
  Chain chain;
  for (std::size_t at = first; at + left < map.factors.size(); ++at) {
    chain.factors.push_back(packer.factor(map.factors[at], at + 1 == map.factors.size() ? gates : Gates{}));
  }
  return chain;
}

const std::int32_t* places_of(Packer& packer, const stored::Units& units) {
  return units.places ? reinterpret_cast<const std::int32_t*>(packer.copy(*units.places)) : nullptr;
}

// Whether the first factor of this layer's input map is that of the recurrent map of the layer before.
bool takes_projection(const stored::Network& network, std::size_t layer) {
  if (layer == 0 || layer >= network.layers.size()) return false;
  const auto &before = network.layers[layer - 1], &own = network.layers[layer];
  const auto &one = before[0].recurrent.factors, &other = own[0].input.factors;
  return before.size() == 1 && own.size() == 1 && one.size() > 1 && other.size() > 1 && !own[0].table &&
         one[0].values == other[0].values && one[0].scales == other[0].scales && one[0].steps == other[0].steps &&
         one[0].bits == other[0].bits && one[0].rows == other[0].rows;
}

void pack_recurrent(Packer& packer, const stored::Cell& stored, bool gives, Cell& cell) {
  const Kind& kind = *stored.kind;
  const stored::Matrix& last = stored.recurrent.factors.back();
  const Gates first = stored.gate.empty() ? Gates{0, kind.gates - kind.later_gates, kind.gates} : Gates{};
  if (gives) cell.shared.factors = {packer.factor(stored.recurrent.factors[0], {})};
  cell.recurrent = chain_of(packer, stored.recurrent, {}, gives, 1);
  if (kind.later_gates) {
    std::vector<Factor>& factors = cell.later.factors = cell.shared.factors;
    factors.insert(factors.end(), cell.recurrent.factors.begin(), cell.recurrent.factors.end());
    factors.push_back(packer.factor(last, {first.count, kind.later_gates, kind.gates}));
  }
  if (kind.sums_apart) cell.recurrent_bias = packer.vector(stored.recurrent_bias, last.outputs(), first);
  if (!last.detector) return cell.recurrent.factors.push_back(packer.factor(last, first));
  if (const Index fixed = (cell.detector = *last.detector).gate; fixed >= 0) {
    cell.recurrent.factors.push_back(packer.factor(last, first));
    for (Index gate = 0; gate < kind.gates; ++gate) {  // the others only so that they can be unpacked
      const Factor own = packer.factor(*last.residual, {gate, 1, kind.gates});
      if (gate == fixed) cell.lower.factors = {own};
    }
    return;
  }
  const auto [upper, lower] = packer.planes(last, first);
  cell.recurrent.factors.push_back(upper);
  cell.lower.factors = {lower};
}

// Its results come from the kernels that would otherwise compute them at each call.
Memo memo_of(Packer& packer, const Kernels& kernels, const Array& table, const Cell& cell) {
  const Index entries = table.shape[0], stride = round_up(cell.input.outputs(), kernels.lanes);
  const bool overreads = cell.kind->sums_apart && cell.hidden % kernels.lanes;  // its last gate, as a whole vector
  const Memo memo{entries,
                  table.shape[1],
                  packer.rows(table, 1),
                  packer.zeros<float>(entries * stride + overreads * kernels.lanes),
                  stride,
                  packer.zeros<Memo::Slot>(kSlotsPerEntry * entries),
                  kSlotsPerEntry * entries};
  if (memo.keys) memo.fill(kernels, cell.input, cell.bias);
  return memo;
}

// A shared projection of h is held by the cell that `gives` it, and left out by the one that `takes` it.
Cell cell_of(Packer& packer, const Kernels& kernels, const stored::Cell& stored, bool takes, bool gives) {
  const Gates gates = Gates::all(stored.kind->gates), sums = stored.gate.empty() ? gates : Gates{};
  Cell cell{};
  cell.kind = stored.kind;
  cell.hidden = stored.hidden();
  cell.width = stored.width();
  cell.reverse = stored.reverse;
  cell.fast_activations = stored.fast_activations;
  cell.input = chain_of(packer, stored.input, sums, takes);
  pack_recurrent(packer, stored, gives, cell);
  cell.gate = chain_of(packer, stored.gate, gates);
  cell.projection = chain_of(packer, stored.projection);
  cell.bias = packer.vector(stored.bias, stored.input.outputs(), sums);
  if (stored.gate_bias) cell.gate_bias = packer.vector(stored.gate_bias, stored.gate.outputs(), gates);
  cell.places = places_of(packer, stored.units);
  cell.variant = stored.variant;
  if (stored.peepholes) cell.variant->peepholes = packer.rows(*stored.peepholes, kernels.lanes);
  if (stored.table) cell.memo = memo_of(packer, kernels, *stored.table, cell);
  schedule(cell, stored);
  return cell;
}

Network build(Packer& packer, const stored::Network& stored, const Kernels& kernels, Index threads) {
  Network network{&kernels, {}, stored.spare_layers * Index(stored.layers.back().size()), threads, 0, 0};
  Index bytes = 0;
  for (std::size_t index = 0; index < stored.layers.size(); ++index) {
    const bool takes = takes_projection(stored, index), gives = takes_projection(stored, index + 1);
    network.layers.emplace_back();
    for (const stored::Cell& cell : stored.layers[index]) {
      network.layers.back().push_back(cell_of(packer, kernels, cell, takes, gives));
      bytes += cell.bytes();
    }
  }
  network.parallel_rows = parallel_rows(bytes);
  network.span_rows = span_rows(network);
  return network;
}

const float* bias_of(Packer& packer, const stored::Affine& stored, const std::vector<Index>& outputs, Index lanes) {
  float* bias = stored.bias ? packer.zeros<float>(round_up(outputs.size(), lanes)) : nullptr;
  for (std::size_t at = 0; bias && at < outputs.size(); ++at) bias[at] = stored.bias->at<float>(outputs[at]);
  return bias;
}

std::vector<Band> groups_of(Packer& packer, const stored::Affine& stored, Index lanes) {
  std::vector<Band> groups;
  std::vector<Index> own(stored.map.outputs() / stored.groups);
  for (Index group = 0; stored.groups > 1 && group < stored.groups; ++group) {
    std::iota(own.begin(), own.end(), group * own.size());
    groups.push_back({packer.some_rows(stored.map.factors.back(), own), bias_of(packer, stored, own, lanes)});
  }
  return groups;
}

// The first band is packed without the outputs that later ones replace. Each holds a copy of its outputs' biases.
Bands bands_of(Packer& packer, const stored::Affine& stored, Index lanes) {
  if (stored.bands.empty()) return {};
  const Index outputs = stored.map.outputs(), count = stored.bands.size(), vectors = ceil_div(outputs, lanes);
  std::vector<std::uint8_t> band_of(outputs);
  for (Index band = 1; band < count; ++band) {
    const auto& [matrix, own] = stored.bands[band];
    packer.copy(*own);
    for (Index at = 0; at < matrix.rows; ++at) band_of[own->at<std::int32_t>(at)] = band;
  }
  auto* sources = packer.zeros<std::uint8_t>(vectors * lanes);
  auto* starts = packer.zeros<std::int32_t>((vectors + 1) * count);
  std::vector<std::vector<Index>> members(count);
  for (Index output = 0; output < outputs; ++output) {
    const Index band = band_of[output], vector = output / lanes;
    if (sources) sources[output] = 16 * band + members[band].size() - starts[vector * count + band];
    members[band].push_back(output);
    for (Index each = 0; starts && each < count; ++each) starts[(vector + 1) * count + each] = members[each].size();
  }
  Bands bands{{}, sources, starts};
  for (Index band = 0; band < count; ++band) {
    const std::vector<Index>& own = members[band];
    const stored::Matrix& matrix = stored.bands[band].matrix;
    bands.each.push_back(
        {band ? packer.factor(matrix, {}) : packer.some_rows(matrix, own), bias_of(packer, stored, own, lanes)});
  }
  return bands;
}

Affine build(Packer& packer, const stored::Affine& stored, const Kernels& kernels, Index threads) {
  const stored::Map& applied = stored.exact ? stored.preview : stored.map;
  Chain chain = chain_of(packer, applied, {}, 0, !stored.bands.empty() || stored.groups > 1);
  Bands bands = bands_of(packer, stored, kernels.lanes);
  std::vector<Band> groups = groups_of(packer, stored, kernels.lanes);
  for (const auto* pieces : {&bands.each, &groups}) {
    if (!pieces->empty()) chain.factors.emplace_back(pieces->back().factor).outputs = applied.outputs();
  }
  return {&kernels,
          std::move(chain),
          std::move(bands),
          std::move(groups),
          stored.bias ? packer.vector(stored.bias, applied.outputs(), {}) : nullptr,
          stored.exact,
          stored.exact ? packer.row_major(stored.map.factors[0]) : RowMajor{},
          places_of(packer, stored.units),
          stored.units.places ? stored.units.width : stored.groups * applied.inputs(),
          threads,
          parallel_rows(applied.bytes())};
}

template <class Runner, class Stored>
Packed<Runner> counted_and_packed(const Stored& stored, const Kernels& kernels, Index threads,
                                  std::shared_ptr<Memory> memory) {
  Packer counter(kernels, nullptr), packer(kernels, memory.get());
  build(counter, stored, kernels, threads);
  memory->reserve(counter.bytes);
  Runner runner = build(packer, stored, kernels, threads);
  return {std::move(runner), std::move(memory), packer.bytes, std::move(packer.unpackings)};
}

}  // namespace

Packed<Network> pack(const stored::Network& network, const Kernels& kernels, Index threads,
                     std::shared_ptr<Memory> memory) {
  return counted_and_packed<Network>(network, kernels, threads, std::move(memory));
}

Packed<Affine> pack(const stored::Affine& affine, const Kernels& kernels, Index threads,
                    std::shared_ptr<Memory> memory) {
  return counted_and_packed<Affine>(affine, kernels, threads, std::move(memory));
}

}  // namespace leanlstm
