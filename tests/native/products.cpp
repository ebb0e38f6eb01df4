// One factor of any form and precision against the scalar reference. Integer factors must match to the bit.
#include "cases.h"
#include "description.h"

namespace leanlstm::sweep {
namespace {

// A map that holds `weights`, after a first factor that CP must have.
Json map_of(Description& description, Random& random, const Weights& weights) {
  Json map = Json::array();
  description.append(map, random_weights(random, Precision::float32, Form::dense, 1, weights.inputs, 0));
  description.append(map, weights);
  return map;
}

// The loader takes gates only in a cell.
stored::Matrix read_factor(Description& description, Random& random, const Weights& w, const Kind* kind) {
  const Json map = map_of(description, random, w);
  if (!kind)
    return std::get<stored::Affine>(part_of({{"kind", "affine"}, {"map", map}}, description.arrays)).map.factors[1];
  const Index units = w.outputs / kind->gates;
  Json cell{{"kind", kind->name}, {"input", map}, {"reverse", false}, {"recurrent", Json::array()}};
  description.append(cell["recurrent"], random_weights(random, Precision::float32, Form::dense, units, 1, 0));
  description.append(cell["recurrent"], random_weights(random, Precision::float32, Form::dense, 1, w.outputs, 0));
  cell["bias"] = description.floats(Values(w.outputs), {w.outputs});
  if (kind->has_recurrent_bias) cell["recurrent_bias"] = description.floats(Values(units), {units});
  const Json network{{"kind", "network"}, {"layers", Json::array({Json::array({cell})})}};
  return std::get<stored::Network>(part_of(network, description.arrays)).layers[0][0].input.factors[1];
}

}  // namespace

void check_product(Index number, const Tables& tables) {
  Random random(number);
  const Kind* kind = random.one_in(2) ? &kKinds[random.between(0, kKindCount - 1)] : nullptr;
  const bool backwards = random.one_in(2);
  const Index gates = kind ? kind->gates : 0;
  const Index inputs = random.size(100), outputs = gates ? gates * random.size(90) : random.size(200);
  const Index rows = random.one_in(3) ? 1 : random.between(2, 14), cut = random.between(0, 8);
  const float gain = random.pick({1.0f, 1.0f, 1e-4f});  // the last makes halves subnormal
  const Weights weights = random_weights(random, Precision(number % 5), inputs, outputs, gates, gain);
  Values x = random.values(rows * inputs);
  const float last = random.pick({0.0f, 1.0f, -1.0f});  // a last row of the most extreme levels, or of none
  if (random.one_in(3)) std::fill_n(x.end() - inputs, inputs, last);
  std::vector<std::vector<Output>> wanted;
  for (Index row = 0; row < rows; ++row) wanted.push_back(reference_product(weights, &x[row * inputs]));
  Description description;
  const stored::Matrix matrix = read_factor(description, random, weights, kind);

  for (const Kernels* kernels : tables) {
    Guarded memory;
    const Chain chain{{Packer(*kernels, &memory).factor(matrix, Gates::all(gates))}};
    const auto order = packed_order(outputs, Gates::all(gates), kernels->layout(Precision::float32, Form::dense));
    const Index stride = order.size(), panels = panel_count(*kernels, outputs), together = gates == 3 ? 3 : 1;
    const Index middle = (panels - 1) * cut / 8 / together * together;
    const Addend zeros{gates ? memory.zeros<float>(stride) : nullptr};
    float* out = memory.zeros<float>(rows * stride);
    ChainRunner runner;
    runner.reserve(chain, rows);
    const KernelMode mode;
    runner.start_with(*kernels, chain, memory.copy(x), inputs, rows);
    runner.finish(middle, panels, backwards, zeros, out, stride);
    runner.finish(0, middle, backwards, zeros, out, stride);
    for (Index row = 0; row < rows; ++row) {
      for (Index place = 0; place < outputs; ++place) {
        const Output& output = wanted[row][order[place]];
        expect_near(*kernels, "a product", out[row * stride + place], output.value, output.allowed);
      }
    }
  }
}

}  // namespace leanlstm::sweep
