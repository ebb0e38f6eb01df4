#include "description.h"

#include <cmath>

namespace leanlstm::sweep {
namespace {

std::uint16_t half_bits(float value) {
  const float size = std::abs(value);
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return (value < 0) << 15 | (((exponent + 14) << 10) + int(std::ldexp(size, 10 - exponent)));
}

// The blocks that are not all zero, and a bit for each block.
Values kept_blocks(const Weights& w, std::vector<std::uint8_t>& bits) {
  const Index units = w.outputs / std::max<Index>(w.gates, 1);
  Values kept;
  for (Index first = 0, end = 0, bit = 0; first < w.outputs; first = end) {
    end = std::min(first + kBlockOutputs, (first / units + 1) * units);
    for (Index input = 0; input < w.inputs; input += kBlockInputs, ++bit) {
      Values block;
      for (Index row = first; row < first + kBlockOutputs; ++row) {
        for (Index at = input; at < input + kBlockInputs; ++at) block.push_back(w.at(row < end ? row : -1, at));
      }
      bits.resize(bit / 8 + 1);
      if (std::all_of(block.begin(), block.end(), [](float value) { return value == 0; })) continue;
      bits.back() |= 128 >> bit % 8;
      kept.insert(kept.end(), block.begin(), block.end());
    }
  }
  return kept;
}

}  // namespace

Json Description::store(const char* dtype, std::vector<Index> shape, const void* data) {
  const std::string name = text_of(arrays.size());
  const Index bytes = bytes_of(dtype, shape);
  char* own = memory_.zeros<char>(bytes);
  std::copy_n(static_cast<const char*>(data), bytes, own);
  arrays[name] = {name, dtype, shape, own, bytes};
  return name;
}

// In the precision of `w`. For int4 they are levels, with an even number in each row.
Json Description::values(const Weights& w, const Values& values, std::vector<Index> shape) {
  if (w.precision == Precision::float32) return floats(values, shape);
  std::vector<std::uint16_t> halves;
  std::vector<std::int8_t> bytes;
  for (std::size_t at = 0; at < values.size(); ++at) {
    if (w.precision == Precision::float16) halves.push_back(half_bits(values[at]));
    if (w.precision == Precision::int16) halves.push_back(std::int16_t(values[at]));
    if (w.precision == Precision::int8) bytes.push_back(values[at]);
    if (w.precision == Precision::int4 && at % 2) bytes.push_back(int(values[at - 1] + 8) | int(values[at] + 8) << 4);
  }
  if (w.precision == Precision::int4) shape.back() /= 2;
  if (w.precision == Precision::int16) return store("int16", shape, halves.data());
  return w.precision == Precision::float16
             ? store("float16", shape, halves.data())
             : store(w.precision == Precision::int8 ? "int8" : "uint8", shape, bytes.data());
}

void Description::append(Json& map, const Weights& w) {
  Json entry{{"kind", w.form == Form::cp ? "each_gate" : "dense"}};
  if (w.form == Form::cp) map.push_back({{"kind", "diagonal"}, {"values", floats(w.diagonals, {w.gates, w.inputs})}});
  if (w.form == Form::sparse) {
    std::vector<std::uint8_t> bits;
    const Values kept = kept_blocks(w, bits);
    entry = {{"kind", "sparse"}, {"shape", {w.outputs, w.inputs}}, {"gates", w.gates > 0}};
    entry["kept"] = store("uint8", {Index(bits.size())}, bits.data());
    entry["values"] = values(w, kept, {Index(kept.size()) / kBlockOutputs / kBlockInputs, kBlockOutputs, kBlockInputs});
  } else if (w.precision == Precision::int4) {
    Values levels;
    for (Index row = 0; row < w.outputs; ++row) {
      for (Index input = 0; input < round_up(w.inputs, 2); ++input)
        levels.push_back(w.at(row, input) / w.step(row, input));
    }
    const std::vector<std::int8_t> steps(w.steps.begin(), w.steps.end());
    entry = {{"kind", "int4"}, {"inputs", w.inputs}, {"steps", store("int8", {w.outputs, w.groups()}, steps.data())}};
    entry["values"] = values(w, levels, {w.outputs, round_up(w.inputs, 2)});
  } else {
    entry["values"] = values(w, w.values, {w.rows(), w.inputs});
  }
  if (w.is_integer()) entry["scales"] = floats(w.scales, {w.rows()});
  map.push_back(entry);
}

void Description::check_unpacking(const std::map<std::string, Unpacking>& unpackings) const {
  Guarded memory;
  for (const auto& [name, unpacking] : unpackings) {
    const Array& array = arrays.at(name);
    char* data = memory.zeros<char>(array.bytes);
    unpacking.write(data);
    if (!std::equal(data, data + array.bytes, array.data)) throw std::runtime_error("unpacking changed array " + name);
  }
}

}  // namespace leanlstm::sweep
