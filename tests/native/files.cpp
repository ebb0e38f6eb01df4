// Whole files, changed at random and sealed again. The loader must refuse each, or give parts that run.
#include "cases.h"
#include "loader/model.h"
#include "random_network.h"

namespace leanlstm::sweep {
namespace {

constexpr Index kChanges = 12;

void collect(Json& value, std::vector<Json*>& found) {
  found.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) collect(inner, found);
}

// Puts another of its values, or an odd one, in the place of one; or drops a field or an item.
void change(Random& random, Json& tree) {
  static const Json kOdd = Json::parse(R"([null, true, false, 0, 1, -1, 2, 3, 17, 0.5, 1e300, 2147483647,
      18446744073709551615, "", "dense", "sparse", "int4", "each_gate", "gru", "lstm", "U8", [], {}, [[]], [1, 1]])");
  std::vector<Json*> values;
  collect(tree, values);
  const auto any = [&]() -> Json& { return *values[random.between(0, values.size() - 1)]; };
  Json& target = any();
  if (target.is_structured() && !target.empty() && random.one_in(2)) {
    target.erase(std::next(target.begin(), random.between(0, target.size() - 1)));
  } else {
    target = Json(random.one_in(2) ? any() : kOdd[random.between(0, kOdd.size() - 1)]);
  }
}

std::string sealed(Random& random, const Json& manifest, const Arrays& arrays, bool change_header) {
  const std::map<std::string, std::string> types{
      {"float32", "F32"}, {"float16", "F16"}, {"int8", "I8"}, {"uint8", "U8"}, {"int32", "I32"}};
  Json header;
  std::string data;
  header["__metadata__"] = {{"format", "leanlstm"}, {"version", "1"}, {"manifest", manifest.dump()}};
  header["__metadata__"]["sha256"] = checksum(manifest.dump(), arrays);
  for (const auto& [name, array] : arrays) {
    header[name] = {{"dtype", types.at(array.dtype)}, {"shape", array.shape}};
    header[name]["data_offsets"] = {data.size(), data.size() + array.bytes};
    data.append(array.data, array.bytes);
  }
  if (change_header) change(random, header);
  const std::string text = header.dump();
  const std::uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text + data;
}

void run_once(const Network& network) {
  Guarded memory;
  const Index states = network.cells() * 2, inputs = network.inputs(), outputs = network.outputs();
  network.run({3,
               {2, nullptr, nullptr},
               {memory.zeros<float>(6 * inputs), 2 * inputs, inputs},
               {memory.zeros<float>(6 * outputs), 2 * outputs, outputs},
               memory.zeros<float>(states * network.h_width()),
               memory.zeros<float>(states * network.c_width())});
}

void load_and_run(std::string_view content, const Kernels& kernels) {
  const ModelFile file([&](char* buffer, Index size) {
    const Index count = content.copy(buffer, size);
    content.remove_prefix(count);
    return count;
  });
  for (const auto& [name, part] : file.parts()) {
    const auto* network = std::get_if<stored::Network>(&part);
    if (network) run_once(pack(*network, kernels, 1, std::make_shared<Guarded>()));
  }
}

}  // namespace

void check_file(Index number, const Tables& tables) {
  Random random(number);
  Description description;
  const Index inputs = random.size(5), hidden = random.size(9);
  const Json network = random_network(random, description, inputs, hidden, true, random.values(inputs * (number % 2)));
  const Json manifest{{"parts", {{"", network}}}, {"tensors", {{"first", "0"}}}, {"notes", Json::object()}};
  load_and_run(sealed(random, manifest, description.arrays, false), *tables.back());

  for (Index left = kChanges; left > 0; --left) {
    Json changed = manifest;
    const Index what = random.between(0, 5);
    if (what > 2) change(random, changed);
    if (Array& array = description.arrays.at(text_of(random.between(0, description.arrays.size() - 1)));
        what == 2 && array.bytes) {
      const_cast<char*>(array.data)[random.between(0, array.bytes - 1)] = char(random.between(0, 255));
    }
    std::string content = sealed(random, changed, description.arrays, what == 1);
    if (what == 0) content.resize(random.between(0, content.size() + 1));
    try {
      load_and_run(content, *tables[left % tables.size()]);
    } catch (const std::invalid_argument&) {
    }
  }
}

}  // namespace leanlstm::sweep
