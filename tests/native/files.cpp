// Whole files, changed at random and sealed again. The loader must refuse each, or give parts that run.
#include "cases.h"
#include "loader/model.h"
#include "loader/saved_model.h"
#include "mutations.h"
#include "random_network.h"

namespace leanlstm::sweep {
namespace {

constexpr Index kChanges = 12;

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
  const ModelFile file(source_of(content));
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
