#include "packing.h"

#include <cmath>

namespace leanlstm::sweep {
namespace {

using Bytes = std::vector<char>;
using Order = std::vector<Index>;

template <class T>
void append(Bytes& bytes, T value) {
  bytes.resize(bytes.size() + sizeof value);
  std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
}

std::uint16_t half_bits(float value) {
  const float size = std::abs(value);
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return (value < 0) << 15 | (((exponent + 14) << 10) + int(std::ldexp(size, 10 - exponent)));
}

// What one lane multiplies at a time. In int4 that is two quads, of which the second begins at `second`.
void append_term(Bytes& bytes, const Weights& w, Index row, Index first, Index second) {
  if (w.precision == Precision::float32) return append(bytes, w.at(row, first));
  if (w.precision == Precision::float16) return append(bytes, half_bits(w.at(row, first)));
  const auto nibble = [&](Index input) { return int(w.at(row, input) / w.step(row, input)) + 8; };
  for (Index at = 0; at < kQuad; ++at) {
    bytes.push_back(w.precision == Precision::int8 ? int(w.at(row, first + at))
                                                   : nibble(first + at) | nibble(second + at) << 4);
  }
}

void pack_scales(const Weights& w, const Order& order, Guarded& memory, Factor& factor) {
  if (!w.is_integer()) return;
  float* scales = memory.zeros<float>(order.size());
  std::int32_t* starts = memory.zeros<std::int32_t>(order.size());
  for (std::size_t place = 0; place < order.size(); ++place) {
    if (order[place] >= 0) scales[place] = w.scales[order[place]];
    for (Index input = 0; input < w.inputs; ++input) starts[place] -= kLevelOffset * int(w.at(order[place], input));
  }
  factor.scales = scales;
  factor.starts = starts;
}

void pack_panels(const Weights& w, Index lanes, Guarded& memory, Factor& factor) {
  const bool by_gate = w.form == Form::by_gate, int4 = w.precision == Precision::int4;
  const Order order = packed_order(w.rows(), lanes, w.gates && !by_gate);
  const Index places = order.size(), width = by_gate ? lanes : kPanelVectors * lanes;
  Bytes weights, steps;
  for (Index first = 0; first < places; first += width) {
    for (Index input = 0; input < w.inputs; input += int4 ? kOctet : w.is_integer() ? kQuad : 1) {
      for (Index place = first; place < std::min(places, first + width); ++place) {
        append_term(weights, w, order[place], input, input + kQuad);
        if (int4 && input % kGroup == 0) steps.insert(steps.end(), 2, char(int(w.step(order[place], input))));
      }
    }
  }
  factor.weights = memory.copy(weights);
  if (std::any_of(steps.begin(), steps.end(), [](char step) { return step != 1; })) factor.steps = memory.copy(steps);
  if (by_gate) factor.diagonals = pack_rows(w.diagonals, w.inputs, lanes, memory);
  pack_scales(w, order, memory, factor);
}

Order strip_order(const Weights& w) {
  const Index parts = w.gates ? kGates : 1, units = w.outputs / parts;
  Order order;
  for (Index first = 0; first < units; first += kBlockOutputs) {
    for (Index part = 0; part < parts; ++part) {
      for (Index unit = first; unit < first + kBlockOutputs; ++unit)
        order.push_back(unit < units ? part * units + unit : -1);
    }
  }
  return order;
}

// The first input of each of a strip's blocks. A spare one, which lies past the inputs, evens out a strip of integers.
Order kept_blocks(const Weights& w, const Index* rows) {
  Order kept;
  for (Index input = 0; input < w.inputs; input += kBlockInputs) {
    bool any = false;
    for (Index at = 0; !any && at < kBlockOutputs * kBlockInputs; ++at) {
      any = w.at(rows[at / kBlockInputs], input + at % kBlockInputs) != 0;
    }
    if (any) kept.push_back(input);
  }
  if (w.is_integer() && kept.size() % 2) kept.push_back(w.inputs);
  return kept;
}

void pack_strips(const Weights& w, Guarded& memory, Factor& factor) {
  const Order order = strip_order(w);
  const bool int4 = w.precision == Precision::int4;
  Bytes weights;
  std::vector<std::uint32_t> first_blocks{0};
  std::vector<std::uint16_t> columns;
  for (const Index* rows = order.data(); rows < order.data() + order.size(); rows += kBlockOutputs) {
    const Order kept = kept_blocks(w, rows);
    for (Index input : kept) columns.push_back(input < w.inputs ? input / kBlockInputs : 0);
    first_blocks.push_back(columns.size());
    for (std::size_t block = 0; block < kept.size(); block += 1 + int4) {
      for (Index term = 0; term < (w.is_integer() ? 1 : kBlockInputs); ++term) {
        for (Index at = 0; at < kBlockOutputs; ++at)
          append_term(weights, w, rows[at], kept[block] + term, kept[block + int4]);
      }
    }
  }
  factor.weights = memory.copy(weights);
  factor.first_blocks = memory.copy(first_blocks);
  factor.columns = memory.copy(columns);
  factor.gates = w.gates;
  pack_scales(w, order, memory, factor);
}

}  // namespace

Order packed_order(Index outputs, Index lanes, bool gates) {
  const Index parts = gates ? kGates : 1, units = outputs / parts;
  Order order;
  for (Index first = 0; first < units; first += lanes) {
    for (Index part = 0; part < parts; ++part) {
      for (Index unit = first; unit < std::min(units, first + lanes); ++unit) order.push_back(part * units + unit);
    }
  }
  order.resize(round_up(outputs, lanes), -1);
  return order;
}

float* pack_rows(const Values& values, Index width, Index lanes, Guarded& memory) {
  const Index rows = values.size() / width, stride = round_up(width, lanes);
  float* packed = memory.zeros<float>(rows * stride);
  for (Index row = 0; row < rows; ++row) std::copy_n(&values[row * width], width, packed + row * stride);
  return packed;
}

float* pack_vector(const Values& values, Index lanes, bool gates, Guarded& memory) {
  Values packed;
  for (Index output : packed_order(values.size(), lanes, gates)) packed.push_back(output < 0 ? 0 : values[output]);
  return memory.copy(packed);
}

Factor pack(const Weights& weights, Index lanes, Guarded& memory) {
  Factor factor{};
  factor.precision = weights.precision;
  factor.inputs = weights.inputs;
  factor.outputs = weights.outputs;
  weights.form == Form::sparse ? pack_strips(weights, memory, factor) : pack_panels(weights, lanes, memory, factor);
  return factor;
}

}  // namespace leanlstm::sweep
