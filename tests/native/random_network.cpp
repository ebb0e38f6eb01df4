#include "random_network.h"

#include <cmath>

#include "packing.h"

namespace leanlstm::sweep {
namespace {

struct Builder {
  Random random;
  const Kernels& kernels;
  const Index hidden;
  const bool integers;
  Guarded& memory;

  Factor packed(const Weights& weights) { return pack(weights, kernels.lanes, memory); }
  const float* bias(Index outputs, bool gates) {
    return pack_vector(random.values(outputs), kernels.lanes, gates, memory);
  }

  Chain chain(Index inputs, Index outputs, bool gates) {
    Chain result;
    for (Index left = random.pick({1, 1, 2, 3}); left > 0; --left) {
      const Index width = left == 1 ? outputs : random.size(20);
      const auto precision = Precision(random.between(0, integers ? 3 : 1));
      result.factors.push_back(packed(random_weights(random, precision, inputs, width, gates && left == 1)));
      inputs = width;
    }
    return result;
  }

  // The gates stay bounded, or the state would magnify every difference in rounding.
  Variant variant(Index units) {
    const auto any = [&] { return Activation{Curve(random.between(0, int(Curve::softplus))), 0.02f, 0.5f}; };
    const Activation gates{random.pick({Curve::sigmoid, Curve::hardsigmoid}), 0.2f, 0.5f};
    const float* peepholes = pack_rows(random.values(3 * units), units, kernels.lanes, memory);
    return {gates,           any(), any(), random.pick({1.5f, INFINITY}), random.one_in(2) ? peepholes : nullptr,
            random.one_in(2)};
  }

  void make_dynamic(Cell& cell, Index fed, Index units) {
    const auto plane = [&](float gain) {
      return Chain{{packed(random_weights(random, Precision::int4, Form::dense, fed, kGates * units, true, gain))}};
    };
    cell.recurrent = plane(1);
    cell.lower = plane(1.0f / 16);
    cell.detector = {0.1f, 2, 3, 2, 4, random.pick({-1, 1 << 15})};
  }

  void remember(Cell& cell, const Values& table) {
    const Index inputs = cell.input.inputs(), entries = table.size() / inputs;
    const Index stride = round_up(cell.input.outputs(), kernels.lanes);
    cell.memo = {entries,
                 inputs,
                 memory.copy(table),
                 memory.zeros<float>(entries * stride),
                 stride,
                 memory.zeros<Memo::Slot>(2 * entries),
                 2 * entries};
    cell.memo.fill(kernels, cell.input, cell.bias);
  }

  const std::int32_t* places(Index units) {
    std::vector<std::int32_t> spread;
    for (Index unit = 0; unit < units; ++unit) spread.push_back((unit + 1) * hidden / units - 1);
    return memory.copy(spread);
  }

  // `projected` and `shared` are widths, or 0 for none.
  Cell cell(Index inputs, Index units, Index projected, Index shared) {
    Cell cell{};
    const Index outputs = projected ? projected : units, fed = shared ? shared : outputs;
    const bool deep = random.one_in(5);
    const Index sums = deep ? random.size(40) : kGates * units;
    cell.input = chain(inputs, sums, !deep);
    cell.bias = bias(sums, !deep);
    if (integers && !deep && random.one_in(4)) {
      make_dynamic(cell, fed, units);
    } else {
      cell.recurrent = chain(fed, sums, !deep);
    }
    if (deep) {
      cell.gate = chain(sums, kGates * units, true);
      cell.gate_bias = bias(kGates * units, true);
    }
    if (projected) cell.projection = chain(units, projected, false);
    if (shared) cell.shared = chain(outputs, shared, false);
    if (random.one_in(3)) cell.variant = variant(units);
    if (units < hidden) cell.places = places(units);
    cell.width = hidden;
    cell.chunk_rows = random.pick({1, 16, 200});
    cell.max_slices = random.pick({1, 4, 4});
    cell.thread_rows = random.pick({2, 200});
    return cell;
  }
};

}  // namespace

Network random_network(Random random, const Kernels& kernels, Index inputs, Index hidden, bool integers,
                       const Values& table, Guarded& memory) {
  Network network{&kernels, {}, 1, 1, random.pick({1, 8, 1000})};
  const Index layers = random.between(1, 2), directions = random.pick({1, 1, 2});
  const Index projected = random.one_in(4) ? random.size(hidden) : 0;
  Builder builder{random, kernels, hidden, integers, memory};
  for (Index layer = 0; layer < layers; ++layer) {
    Random& draw = builder.random;
    const Index units = !projected && draw.one_in(3) ? draw.size(hidden) : hidden;
    const Index shared = directions == 1 && layer + 1 < layers && draw.one_in(2) ? draw.size(20) : 0;
    std::vector<Cell>& cells = network.layers.emplace_back();
    for (Index direction = 0; direction < directions; ++direction) {
      Cell& cell = cells.emplace_back(builder.cell(inputs, units, projected, shared));
      cell.reverse = direction == 1;
      if (layer == 0 && !table.empty()) builder.remember(cell, table);
    }
    inputs = directions * cells[0].passed_on();
  }
  return network;
}

}  // namespace leanlstm::sweep
