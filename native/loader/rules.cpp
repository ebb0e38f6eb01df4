// The rules of the file format. Whatever passes them can be packed and run without touching other memory.
#include <cstdlib>

#include "loader/parts.h"

namespace leanlstm::stored {
namespace {

constexpr int kInt8Limit = 127, kPairLimit = 128, kDynamicLimit = 119, kMostStep = 15;
constexpr Index kMostInt8Inputs = 131072, kMostSparseInputs = kBlockInputs << 16;

// Whether no value has all the bits of its exponent set.
template <class Bits>
bool is_finite(const Array& array, Bits exponent) {
  Bits largest = 0;
  for (Index at = 0; at < array.bytes / Index(sizeof(Bits)); ++at) {
    largest = std::max<Bits>(largest, array.at<Bits>(at) & exponent);
  }
  return largest != exponent;
}

// Sparse values are taken as rows of one block's inputs.
void check_int8(const Matrix& matrix) {
  const Index width = matrix.values->shape.back();
  int least = 0, most = 0, pair = 0;
  for (const char* row = matrix.values->data; row < matrix.values->data + matrix.values->bytes; row += width) {
    const auto* levels = reinterpret_cast<const std::int8_t*>(row);
    for (Index at = 0; at < width; ++at)
      least = std::min<int>(least, levels[at]), most = std::max<int>(most, levels[at]);
    for (Index at = 0; at + 1 < width; at += 2) pair = std::max(pair, std::abs(levels[at] + levels[at + 1]));
  }
  if (least < -kInt8Limit) refuse("int8 weights must lie within ±", kInt8Limit);
  if (matrix.detector && most > kDynamicLimit) refuse("a dynamic factor holds int8 weights up to ", kDynamicLimit);
  if (!matrix.detector && pair > kPairLimit) {
    refuse("each pair of neighbouring int8 weights must sum to within ±", kPairLimit);
  }
}

void check_int16(const Matrix& matrix) {
  constexpr Index kMostSum = 1 << 20;
  if (matrix.form != Form::dense || matrix.detector) refuse("only a plain dense factor can be int16");
  for (Index row = 0; row < matrix.rows; ++row) {
    Index sum = 0;
    for (Index at = 0; at < matrix.inputs; ++at)
      sum += std::abs(matrix.values->at<std::int16_t>(row * matrix.inputs + at));
    if (sum > kMostSum) refuse("the sizes of a row's int16 weights must sum to at most ", kMostSum);
  }
}

void check_padding(const Matrix& matrix) {
  const Array& values = *matrix.values;
  matrix.each_weight([&](Index row, Index, Index at) {
    if (row >= 0) return;
    const bool zero = matrix.precision == Precision::float32   ? values.at<float>(at) == 0
                      : matrix.precision == Precision::float16 ? !(values.at<std::uint16_t>(at) & 0x7fff)
                      : matrix.precision == Precision::int8    ? !values.data[at]
                                                               : !level_at(values.data, at);
    if (!zero) refuse("a sparse factor has weights outside its shape");
  });
}

// `gates` is how many the map puts out, or 0.
void check_outputs(const Map& map, const std::string& what, Index gates) {
  if (map.empty()) return;
  const Matrix& last = map.factors.back();
  if ((last.form != Form::dense && last.gates != gates) || (last.detector && !gates)) {
    refuse(what, " puts out ", gates ? "the" : "no", " gates, but its last factor says otherwise");
  }
}

void check_parts_of_kind(const Cell& cell) {
  const Kind& kind = *cell.kind;
  const bool dynamic = cell.recurrent.factors.back().detector.has_value();
  const char* lacking = !cell.projection.empty()                ? "a projection"
                        : !cell.gate.empty()                    ? "a gate map"
                        : dynamic                               ? "dynamic precision"
                        : cell.peepholes                        ? "peepholes"
                        : cell.variant && cell.variant->coupled ? "coupled gates"
                                                                : nullptr;
  if (lacking && !kind.has_c) refuse("a cell of kind '", kind.name, "' cannot have ", lacking, "; only an LSTM can");
  if (cell.variant && cell.fast_activations) refuse("a variant of a cell has no fast activations");
  const Index given = cell.recurrent_bias ? cell.recurrent_bias->shape[0] : 0;
  if (given != kind.has_recurrent_bias * cell.hidden()) {
    refuse("a cell of kind '", kind.name, "' has ", kind.has_recurrent_bias ? "a" : "no",
           " recurrent bias for each unit");
  }
}

void check_bands(const std::vector<Band>& bands) {
  const Matrix& first = bands[0].matrix;
  if (Index(bands.size()) > kMostBands) refuse("a factor can have at most 16 bands");
  std::vector<bool> taken(first.rows);
  for (auto band = bands.begin() + 1; band != bands.end(); ++band) {
    if (band->matrix.precision != first.precision || band->matrix.inputs <= band[-1].matrix.inputs) {
      refuse("the bands of a factor must have one precision, and each must read more inputs than the one before");
    }
    if (band->outputs->shape[0] != band->matrix.rows) refuse("a band must name an output for each of its rows");
    check(Units{band->outputs, first.rows});
    for (Index at = 0; at < band->matrix.rows; ++at) {
      if (taken[band->outputs->at<std::int32_t>(at)]) refuse("an output lies in two bands");
      taken[band->outputs->at<std::int32_t>(at)] = true;
    }
  }
}

}  // namespace

void check_values(const Array& array, const char* what, std::initializer_list<const char*> dtypes, Index dimensions) {
  if (std::find(dtypes.begin(), dtypes.end(), array.dtype) == dtypes.end()) {
    std::string listed;
    for (const char* dtype : dtypes) listed += (listed.empty() ? "" : " or ") + std::string(dtype);
    refuse(what, " must be an array of ", listed, ", not ", array.dtype);
  }
  // A sparse factor, whose values alone have three, may keep no block.
  if (Index(array.shape.size()) != dimensions || (array.bytes == 0 && dimensions < 3)) {
    refuse(what, " must have ", dimensions, " dimension(s) and not be empty; its shape is ", array.shape);
  }
  if ((array.dtype == "float32" && !is_finite<std::uint32_t>(array, 0x7f800000)) ||
      (array.dtype == "float16" && !is_finite<std::uint16_t>(array, 0x7c00))) {
    refuse(what, " must be finite, but NaN or infinity was found");
  }
}

void check(const Matrix& matrix) {
  const bool integer = matrix.precision != Precision::float32 && matrix.precision != Precision::float16;
  if (integer != bool(matrix.scales) || (matrix.detector && !integer)) {
    refuse("int8 weights need scales, and other weights take none");
  }
  if (matrix.detector && matrix.detector->gate >= 0 && !matrix.residual) {
    refuse("only a factor of two planes can have a fixed gate");
  }
  if (matrix.form == Form::sparse) {
    if (matrix.inputs > kMostSparseInputs) {
      refuse("a sparse factor reads at most ", kMostSparseInputs, " inputs, not ", matrix.inputs);
    }
    check_padding(matrix);
  }
  if (!integer) return;
  if (matrix.scales->shape[0] != matrix.rows) {
    refuse(matrix.rows, " rows of weights need as many scales, not ", matrix.scales->shape[0]);
  }
  if (matrix.inputs > kMostInt8Inputs) {
    refuse("an int8 factor reads at most ", kMostInt8Inputs, " inputs, not ", matrix.inputs);
  }
  if (matrix.precision == Precision::int8) check_int8(matrix);
  if (matrix.precision == Precision::int16) check_int16(matrix);
  for (Index at = 0; matrix.steps && at < matrix.steps->bytes; ++at) {
    const int step = matrix.steps->at<std::int8_t>(at);
    if (!step || std::abs(step) > kMostStep)
      refuse("the steps of int4 must lie within ±", kMostStep, ", and not be zero");
  }
}

void check(const Map& map) {
  if (map.empty()) refuse("a linear map needs at least one factor");
  for (const Matrix* factor = map.factors.data(); factor < &map.factors.back(); ++factor) {
    if (factor->outputs() != factor[1].inputs) {
      refuse("a factor with ", factor->outputs(), " outputs cannot feed one with ", factor[1].inputs, " inputs");
    }
    if (factor->gates || factor->detector) refuse("only the last factor of a map can put out gates");
  }
}

void check(const Units& units) {
  for (Index at = 0, before = -1; at < units.count(); before = units.places->at<std::int32_t>(at++)) {
    const Index place = units.places->at<std::int32_t>(at);
    if (place <= before || place >= units.width) {
      refuse("the places of units must rise, and lie from 0 to ", units.width - 1);
    }
  }
}

void check(const Cell& cell) {
  const Index gates = cell.kind->gates, sums = cell.bias->shape[0], hidden = cell.hidden();
  if (cell.input.outputs() != sums || cell.recurrent.outputs() != sums || sums % gates) {
    refuse("input map, recurrent map and bias must give ", gates, " gate(s) of one width, not ",
           std::vector<Index>{cell.input.outputs(), cell.recurrent.outputs(), sums}, " values");
  }
  check_parts_of_kind(cell);
  const bool deep = !cell.gate.empty();
  if (deep != bool(cell.gate_bias)) refuse("a gate map and its bias come together");
  if (deep &&
      (cell.gate.inputs() != sums || cell.gate.outputs() != cell.gate_bias->shape[0] || cell.gate.outputs() % gates)) {
    refuse("the gate map must turn ", sums, " values into four gates, each with its bias");
  }
  if (cell.peepholes && cell.peepholes->shape != std::vector<Index>{3, hidden}) {
    refuse("a cell with ", hidden, " units cannot have peepholes of shape ", cell.peepholes->shape);
  }
  if (!cell.projection.empty() && cell.projection.inputs() != hidden) {
    refuse("the projection reads ", cell.projection.inputs(), " values of a cell with ", hidden, " units");
  }
  check_outputs(cell.input, "the input map", deep ? 0 : gates);
  check_outputs(cell.recurrent, "the recurrent map", deep ? 0 : gates);
  check_outputs(cell.gate, "the gate map", gates);
  check_outputs(cell.projection, "the projection map", 0);
  if (cell.input.factors.back().detector || (deep && cell.gate.factors.back().detector)) {
    refuse("only a recurrent map can be dynamic");
  }
  if (cell.table && cell.table->shape[1] != cell.input.inputs()) {
    refuse("a map with ", cell.input.inputs(), " inputs cannot have a table of shape ", cell.table->shape);
  }
  if (cell.recurrent.inputs() != cell.outputs()) {
    refuse("the recurrent map reads ", cell.recurrent.inputs(), " values of a cell with ", cell.outputs());
  }
  if (cell.units.places && (!cell.projection.empty() || cell.units.count() != hidden)) {
    refuse("a narrowed cell has no projection, and a place for each of its ", hidden, " units");
  }
}

void check(const Network& network) {
  const auto& layers = network.layers;
  if (layers.empty() || std::any_of(layers.begin(), layers.end(), [](auto& layer) { return layer.empty(); })) {
    refuse("a network needs at least one layer, and a cell in each");
  }
  const Cell& first = layers[0][0];
  for (Index index = 0, width = first.input.inputs(); index < Index(layers.size()); ++index) {
    const std::vector<Cell>& layer = layers[index];
    if (layer.size() > 2 || (layer.size() == 2 && (layer[0].reverse || !layer[1].reverse))) {
      refuse("layer ", index, " must be one cell, or a forward cell and then a reverse one");
    }
    for (const Cell& cell : layer) {
      if (cell.input.inputs() != width) {
        refuse("layer ", index, " reads ", cell.input.inputs(), " values, but is given ", width);
      }
      if (cell.kind->has_c != first.kind->has_c || cell.kind->gates != first.kind->gates) {
        refuse("layer ", index, " has another kind of cell than layer 0");
      }
      if (cell.width() != first.width() || cell.h_width() != first.h_width()) {
        refuse("layer ", index, " differs in width from layer 0, so they cannot share a state");
      }
      if (cell.hidden() != layer[0].hidden()) refuse("the two directions of layer ", index, " must have as many units");
    }
    width = layer.size() * layer[0].outputs();
  }
  if ((network.repeats_output || network.processing_order) && layers.back().size() > 1) {
    refuse(network.repeats_output ? "repeats_output" : "processing_order", " needs a last layer of one direction");
  }
  if (network.processing_order && !layers.back()[0].reverse) {
    refuse("processing_order needs a last layer that runs in reverse");
  }
}

void check(const Affine& affine) {
  const Map& map = affine.map;
  if (affine.units.places && affine.units.count() != map.inputs()) {
    refuse("a map with ", map.inputs(), " inputs cannot read ", affine.units.count(), " units");
  }
  if (affine.bias && affine.bias->shape[0] != map.outputs()) {
    refuse("a map with ", map.outputs(), " outputs cannot take a bias of ", affine.bias->shape[0]);
  }
  for (const Map* each : {&map, &affine.preview}) check_outputs(*each, "a map that stands alone", 0);
  if (!affine.bands.empty()) check_bands(affine.bands);
  const bool is_plain = !affine.units.places && affine.bands.empty() && affine.preview.empty();
  if (affine.groups > 1 && (!is_plain || map.outputs() % affine.groups || map.factors.back().form != Form::dense)) {
    refuse("groups must divide the outputs of a map with a dense last factor, and no units, bands or preview");
  }
  if (affine.preview.empty()) return;
  if (affine.preview.inputs() != map.inputs() || affine.preview.outputs() != map.outputs()) {
    refuse("a preview must have the shape of the map that it stands in for");
  }
  if (map.factors.size() > 1 || !affine.bands.empty() || map.factors[0].precision != Precision::float32) {
    refuse("the map behind a preview must be one float32 matrix");
  }
}

}  // namespace leanlstm::stored
