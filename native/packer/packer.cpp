#include "packer/packer.h"

#include <cmath>

namespace leanlstm {
namespace {

using stored::level_at;

constexpr char kZeroLevels = char(0x88);
constexpr Index kBlockWeights = kBlockOutputs * kBlockInputs;
constexpr Index kBand = 64;  // inputs that are moved for all of a panel's outputs before the next, to stay in cache

void set_level(char* nibbles, Index index, int level) {
  const int shift = index % 2 * 4;
  nibbles[index / 2] = char((nibbles[index / 2] & ~(15 << shift)) | (level + 8) << shift);
}

int upper_level(int weight) { return (weight + 8) >> 4; }

// Of finite values. Subnormal floats take no part, as they may be flushed.
float widened(std::uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float size = exponent ? float((1024 + fraction) * (Index(1) << (exponent - 1))) : fraction;
  return (half >> 15 ? -size : size) * 0x1p-24f;
}

std::uint16_t narrowed(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const std::uint32_t size = bits & 0x7fffffff;
  return (bits >> 16 & 0x8000) | (size < 113 << 23 ? int(std::abs(value) * 0x1p24f) : (size >> 13) - (112 << 10));
}

}  // namespace

std::vector<Index> packed_order(Index outputs, Gates gates, const Layout& layout) {
  if (!gates.of) gates = Gates::all(1);
  const Index units = outputs / gates.of;
  std::vector<Index> order;
  order.reserve(gates.count * (units + layout.units));
  for (Index first = 0; first < units; first += layout.units) {
    for (Index gate = gates.first; gate < gates.first + gates.count; ++gate) {
      for (Index unit = first; unit < first + layout.units && (unit < units || layout.pads_gates); ++unit) {
        order.push_back(unit < units ? gate * units + unit : -1);
      }
    }
  }
  order.resize(round_up(order.size(), layout.units), -1);
  return order;
}

// Where each weight of one matrix goes. A strip of a sparse matrix is a panel whose inputs are those of its blocks.
class Packer::Placement {
 public:
  struct Panel {
    Index first_place, width, inputs;
    Index packed;  // its first weight
    Index strip;   // if sparse, with `stored` as its first weight among the stored ones
    Index stored;
  };

  stored::Shape shape;
  Precision precision;  // of the packed weights
  Layout layout;
  Gates gates;
  Index wide_lanes;                                            // 0, unless the kernels widen bytes
  std::shared_ptr<const std::vector<Index>> chosen = nullptr;  // the order, if only some rows are packed

  // The gates share the rows of CP.
  std::vector<Index> order() const {
    if (chosen) return *chosen;
    return packed_order(shape.rows, shape.form == Form::cp ? Gates{} : gates, layout);
  }

  // The stored strip that begins with this row.
  Index strip_of(Index row) const {
    return row / shape.section_rows() * shape.section_strips() + row % shape.section_rows() / kBlockOutputs;
  }

  std::vector<Panel> panels() const {
    const bool sparse = shape.form == Form::sparse;
    std::vector<Index> first_blocks(sparse ? shape.strips() + 1 : 0);
    for (Index strip = 0; sparse && strip < shape.strips(); ++strip) {
      first_blocks[strip + 1] = first_blocks[strip];
      for (Index column = 0; column < shape.columns(); ++column) first_blocks[strip + 1] += shape.keeps(strip, column);
    }
    const std::vector<Index> rows = order();
    std::vector<Panel> found;
    for (Index first = 0, places = rows.size(); first < places; first += layout.panel_outputs) {
      Panel panel{first, std::min(layout.panel_outputs, places - first), shape.inputs, end_of(found), 0, 0};
      if (sparse) {
        panel.strip = strip_of(rows[first]);
        panel.inputs = (first_blocks[panel.strip + 1] - first_blocks[panel.strip]) * kBlockInputs;
        panel.stored = first_blocks[panel.strip] * kBlockWeights;
      }
      found.push_back(panel);
    }
    return found;
  }

  Index end_of(const std::vector<Panel>& panels) const {
    if (panels.empty()) return 0;
    return panels.back().packed + panels.back().width * round_up(panels.back().inputs, layout.inputs_multiple);
  }

  // Calls visit(place, row, input within the panel, stored index, packed index, count) for each float, or for each quad
  // or pair of integers. The count is how many of those there are.
  template <class Visit>
  void each_term(const Visit& visit) const {
    const std::vector<Index> rows = order();
    const bool sparse = shape.form == Form::sparse;
    const Index term = layout.term_inputs, row_stride = shape.row_stride();
    for (const Panel& panel : panels()) {
      for (Index band = 0; band < panel.inputs; band += kBand) {
        const Index end = std::min(panel.inputs, band + kBand), step = std::min(term, kQuad);
        for (Index lane = 0; lane < panel.width; ++lane) {
          const Index place = panel.first_place + lane, row = rows[place];
          if (row < 0) continue;
          for (Index input = band; input < end; input += step) {
            const Index stored = sparse ? panel.stored + (input & -kQuad) * kBlockOutputs + lane * kQuad + (input & 3)
                                        : row * row_stride + input;
            // In int4, a term's second quad lies in the high halves of the bytes of its first.
            const Index packed =
                panel.packed + (input & -term) * panel.width + lane * term + (input & (term - 1)) / kQuad;
            visit(place, row, input, stored, packed, std::min(step, end - input));
          }
        }
      }
    }
  }

  // The packed index of one weight of a quad of integers.
  Index in_quad(Index packed, Index at) const {
    if (!wide_lanes) return packed + at * (precision == Precision::int4 ? 2 : 1);
    const Index lane = packed / kQuad & (wide_lanes - 1);
    return packed - 2 * lane + at % 2 * 2 * wide_lanes + at / 2;
  }

  void set_integer(char* weights, Index index, int value) const {
    if (precision == Precision::int4) return set_level(weights, index, value);
    wide_lanes ? void(reinterpret_cast<std::int16_t*>(weights)[index] = value) : void(weights[index] = char(value));
  }

  int integer(const char* weights, Index index) const {
    if (precision == Precision::int4) return level_at(weights, index);
    return wide_lanes ? reinterpret_cast<const std::int16_t*>(weights)[index] : std::int8_t(weights[index]);
  }

  // Calls visit(stored index, packed index, the index of its step) for each weight of int8 or int4.
  template <class Visit>
  void each_integer(const Visit& visit) const {
    each_term([&, groups = shape.groups()](Index, Index row, Index input, Index stored, Index packed, Index count) {
      for (Index at = 0; at < count; ++at) visit(stored + at, in_quad(packed, at), row * groups + input / kGroup);
    });
  }

  // Calls visit(stored index, packed index) for each step of a dense int4 matrix.
  template <class Visit>
  void each_step(const Visit& visit) const {
    const std::vector<Index> rows = order();
    const Index groups = shape.groups();
    for (const Panel& panel : panels()) {
      for (Index lane = 0; lane < panel.width; ++lane) {
        const Index row = rows[panel.first_place + lane];
        for (Index group = 0; row >= 0 && group < groups; ++group) {
          visit(row * groups + group, panel.first_place * groups + group * panel.width + lane);
        }
      }
    }
  }
};

Packer::Placement Packer::place(const stored::Matrix& matrix, Precision precision, Gates gates) {
  if (precision == Precision::float16 && kernels_.widens_halves) precision = Precision::float32;
  if (precision == Precision::int4 && kernels_.widens_bytes) precision = Precision::int8;
  return {matrix, precision, kernels_.layout(precision, matrix.form), gates,
          kernels_.widens_bytes ? kernels_.lanes : 0};
}

// All but the weights, their steps and their starts.
Factor Packer::begin(const stored::Matrix& matrix, const Placement& placement) {
  const Gates gates = placement.gates;
  Factor factor{};
  factor.precision = placement.precision;
  factor.inputs = matrix.inputs;
  factor.outputs = gates.of ? matrix.outputs() / gates.of * gates.count : matrix.outputs();
  factor.gates = gates.count;
  if (matrix.scales) factor.scales = gathered(matrix.scales, [placement] { return placement.order(); });
  if (matrix.diagonals) {
    const float* diagonals = rows(*matrix.diagonals, kernels_.lanes);
    if (diagonals) factor.diagonals = diagonals + gates.first * round_up(matrix.inputs, kernels_.lanes);
  }
  if (matrix.form != Form::sparse) return factor;

  const auto strips = placement.panels();
  auto* first_blocks = zeros<std::uint32_t>(strips.size() + 1);
  auto* columns = zeros<std::uint16_t>(placement.end_of(strips) / kBlockWeights);
  for (std::size_t at = 0; memory_ && at < strips.size(); ++at) {
    Index block = first_blocks[at] = strips[at].packed / kBlockWeights;
    for (Index column = 0; column < matrix.columns(); ++column) {
      if (matrix.keeps(strips[at].strip, column)) columns[block++] = column;
    }
  }
  if (memory_) first_blocks[strips.size()] = placement.end_of(strips) / kBlockWeights;
  factor.first_blocks = first_blocks, factor.columns = columns;
  on_unpacking(*matrix.bits, [=](char* bits) {
    const std::vector<Index> rows = placement.order();
    for (std::size_t at = 0; at * kBlockOutputs < rows.size(); ++at) {
      for (Index block = first_blocks[at], last = -1; block < first_blocks[at + 1]; last = columns[block++]) {
        const Index bit = placement.strip_of(rows[at * kBlockOutputs]) * placement.shape.columns() + columns[block];
        if (columns[block] > last) bits[bit / 8] |= char(128 >> bit % 8);  // or else it is padding
      }
    }
  });
  return factor;
}

template <class Stored, class Packed>
const Packed* Packer::as_stored(const stored::Matrix& matrix, const Placement& placement) {
  Packed* weights = zeros<Packed>(placement.end_of(placement.panels()));
  if (!weights) return nullptr;
  placement.each_term(
      [weights, &values = *matrix.values](Index, Index, Index, Index stored, Index packed, Index count) {
        for (Index at = 0; at < count; ++at) {
          const Stored value = values.template at<Stored>(stored + at);
          weights[packed + at] = sizeof(Stored) == sizeof(Packed) ? value : widened(value);
        }
      });
  on_unpacking(matrix, placement, [=](const Placement& placement, char* data) {
    placement.each_term([=](Index, Index, Index, Index stored, Index packed, Index count) {
      for (Index at = 0; at < count; ++at) {
        const Stored value = sizeof(Stored) == sizeof(Packed) ? weights[packed + at] : narrowed(weights[packed + at]);
        std::memcpy(data + (stored + at) * sizeof value, &value, sizeof value);
      }
    });
  });
  return weights;
}

// `level(stored index)` gives each weight, which counts as often as its step says.
template <class Level>
char* Packer::integers(const Placement& placement, const Array* steps, const Level& level, Factor& factor) {
  const bool halves = placement.precision == Precision::int4;
  const Index count = placement.end_of(placement.panels()), groups = placement.shape.groups();
  const Index size = halves ? count / 2 : placement.wide_lanes ? 2 * count : count;
  char* weights = zeros<char>(size);
  auto* starts = zeros<std::int32_t>(placement.order().size());
  factor.weights = weights, factor.starts = starts;
  if (!weights) return nullptr;
  if (halves) std::fill_n(weights, size, kZeroLevels);
  placement.each_term([=](Index place, Index row, Index input, Index stored, Index packed, Index count) {
    const int step = steps ? steps->at<std::int8_t>(row * groups + input / kGroup) : 1;
    int sum = 0;
    for (Index at = 0; at < count; ++at) {
      const int found = level(stored + at);
      placement.set_integer(weights, placement.in_quad(packed, at), halves ? found : found * step);
      sum += found;
    }
    starts[place] -= kLevelOffset * sum * step;
  });
  return weights;
}

// Each is two equal bytes. They are left out if all are 1.
const char* Packer::steps(const Array& array, const Placement& placement) {
  if (std::all_of(array.data, array.data + array.bytes, [](char step) { return step == 1; })) {
    on_unpacking(array, [size = array.bytes](char* data) { std::fill_n(data, size, 1); });
    return nullptr;
  }
  char* pairs = zeros<char>(2 * placement.order().size() * placement.shape.groups());
  if (!pairs) return nullptr;
  placement.each_step([&](Index stored, Index packed) { std::fill_n(pairs + 2 * packed, 2, array.data[stored]); });
  on_unpacking(array, [=](char* data) {
    placement.each_step([&](Index stored, Index packed) { data[stored] = pairs[2 * packed]; });
  });
  return pairs;
}

Factor Packer::factor(const stored::Matrix& matrix, Gates gates) {
  return placed(matrix, place(matrix, matrix.precision, gates));
}

Factor Packer::some_rows(const stored::Matrix& matrix, const std::vector<Index>& rows) {
  Placement placement = place(matrix, matrix.precision, {});
  std::vector<Index> order = rows;
  order.resize(round_up(rows.size(), placement.layout.units), -1);
  placement.chosen = std::make_shared<const std::vector<Index>>(std::move(order));
  Factor factor = placed(matrix, placement);
  factor.outputs = rows.size();
  return factor;
}

Factor Packer::placed(const stored::Matrix& matrix, const Placement& placement) {
  const char* stored = matrix.values->data;
  Factor factor = begin(matrix, placement);
  if (matrix.precision == Precision::float32) {
    factor.weights = as_stored<float>(matrix, placement);
  } else if (matrix.precision == Precision::float16) {
    factor.weights = kernels_.widens_halves
                         ? static_cast<const void*>(as_stored<std::uint16_t, float>(matrix, placement))
                         : as_stored<std::uint16_t>(matrix, placement);
  } else if (matrix.precision == Precision::int16) {
    factor.weights = as_stored<std::int16_t>(matrix, placement);
    factor.starts = zeros<std::int32_t>(placement.order().size());
  } else if (matrix.precision == Precision::int8) {
    const char* weights = integers(placement, nullptr, [=](Index at) { return std::int8_t(stored[at]); }, factor);
    on_unpacking(matrix, placement, [=](const Placement& placement, char* data) {
      placement.each_integer([&](Index from, Index packed, Index) { data[from] = placement.integer(weights, packed); });
    });
  } else {
    const char* weights = integers(placement, matrix.steps, [=](Index at) { return level_at(stored, at); }, factor);
    const char* applied = matrix.steps && kernels_.widens_bytes ? copy(*matrix.steps) : nullptr;
    if (matrix.steps && !kernels_.widens_bytes) factor.steps = steps(*matrix.steps, placement);
    on_unpacking(matrix, placement, [=](const Placement& placement, char* data) {
      placement.each_integer([&](Index from, Index packed, Index step) {
        const int weight = placement.integer(weights, packed);
        set_level(data, from, applied ? weight / std::int8_t(applied[step]) : weight);
      });
    });
  }
  return factor;
}

std::pair<Factor, Factor> Packer::planes(const stored::Matrix& matrix, Gates gates) {
  if (matrix.residual) return {factor(matrix, gates), factor(*matrix.residual, gates)};
  const Placement placement = place(matrix, Precision::int4, gates);
  const auto* stored = reinterpret_cast<const std::int8_t*>(matrix.values->data);
  Factor lower = begin(matrix, placement), upper = lower;
  const Index places = placement.order().size();
  float* scales = zeros<float>(places);
  for (Index at = 0; scales && at < places; ++at) scales[at] = 16 * lower.scales[at];
  upper.scales = scales;
  const char* high = integers(placement, nullptr, [=](Index at) { return upper_level(stored[at]); }, upper);
  const char* low =
      integers(placement, nullptr, [=](Index at) { return stored[at] - 16 * upper_level(stored[at]); }, lower);
  on_unpacking(*matrix.values, [=](char* data) {
    placement.each_integer([&](Index at, Index packed, Index) {
      data[at] = char(16 * placement.integer(high, packed) + placement.integer(low, packed));
    });
  });
  return {upper, lower};
}

float* Packer::gathered(const Array* array, const Order& order) {
  const std::vector<Index> indices = order();
  float* packed = zeros<float>(indices.size());
  if (!packed || !array) return packed;
  for (std::size_t at = 0; at < indices.size(); ++at) packed[at] = indices[at] < 0 ? 0 : array->at<float>(indices[at]);
  on_unpacking(*array, [=](char* data) {
    const float* value = packed;
    for (Index index : order()) {
      if (index >= 0) std::memcpy(data + index * sizeof(float), value, sizeof(float));
      ++value;
    }
  });
  return packed;
}

const float* Packer::vector(const Array* array, Index outputs, Gates gates) {
  const Index skipped = array ? outputs - array->shape[0] : 0;
  return gathered(array, [=, layout = kernels_.layout(Precision::float32, Form::dense)] {
    std::vector<Index> order = packed_order(outputs, gates, layout);
    for (Index& index : order) index -= skipped;
    return order;
  });
}

const float* Packer::rows(const Array& array, Index lanes) {
  stored::Matrix matrix{};
  static_cast<stored::Shape&>(matrix) = {Precision::float32, Form::dense, array.shape[0], array.shape[1]};
  matrix.values = &array;
  return padded_rows(matrix, round_up(matrix.inputs, lanes));
}

RowMajor Packer::row_major(const stored::Matrix& matrix) {
  const Index stride = round_up(matrix.inputs, kernels_.lanes);
  return {padded_rows(matrix, stride), matrix.inputs, stride};
}

const float* Packer::padded_rows(const stored::Matrix& matrix, Index stride) {
  stored::Shape shape = matrix;
  if (matrix.bits) shape.kept = reinterpret_cast<const std::uint8_t*>(copy(*matrix.bits));
  float* packed = zeros<float>(shape.rows * stride);
  if (!packed) return nullptr;
  shape.each_weight([=, values = matrix.values->data](Index row, Index input, Index at) {
    if (row >= 0) std::memcpy(packed + row * stride + input, values + at * sizeof(float), sizeof(float));
  });
  on_unpacking(*matrix.values, [=](char* data) {
    shape.each_weight([=](Index row, Index input, Index at) {
      if (row >= 0) std::memcpy(data + at * sizeof(float), packed + row * stride + input, sizeof(float));
    });
  });
  return packed;
}

const char* Packer::copy(const Array& array) {
  char* packed = zeros<char>(array.bytes);
  if (packed) std::copy_n(array.data, array.bytes, packed);
  on_unpacking(array, [packed, size = array.bytes](char* data) { std::copy_n(packed, size, data); });
  return packed;
}

void Unpacking::write(char* data) const {
  std::fill_n(data, bytes_of(dtype, shape), padding);
  for (const auto& step : *steps) step(data);
}

// The stored bits of a sparse matrix are gone by then, so they are unpacked first.
void Packer::on_unpacking(const stored::Matrix& matrix, Placement placement,
                          std::function<void(const Placement&, char*)> step) {
  if (!memory_) return;
  const auto bits = matrix.bits ? std::optional(unpackings.at(matrix.bits->name)) : std::nullopt;
  on_unpacking(*matrix.values, [=](char* data) {
    std::vector<char> kept(bits ? bits->shape[0] : 0);
    if (bits) bits->write(kept.data());
    Placement known = placement;
    known.shape.kept = reinterpret_cast<const std::uint8_t*>(kept.data());
    step(known, data);
  });
  if (matrix.precision == Precision::int4) unpackings[matrix.values->name].padding = kZeroLevels;
}

void Packer::on_unpacking(const Array& array, std::function<void(char*)> step) {
  if (!memory_) return;
  Unpacking& unpacking = unpackings[array.name];
  unpacking.dtype = array.dtype, unpacking.shape = array.shape;
  unpacking.steps->push_back(std::move(step));
}

}  // namespace leanlstm
