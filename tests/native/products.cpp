// One factor of any form and precision against the scalar reference. Integer factors must match to the bit.
#include "cases.h"
#include "chain.h"
#include "packing.h"

namespace leanlstm::sweep {

void check_product(Index number, const Tables& tables) {
  Random random(number);
  const bool gates = random.one_in(2), backwards = random.one_in(2);
  const Index inputs = random.size(100), outputs = gates ? kGates * random.size(70) : random.size(200);
  const Index rows = random.one_in(3) ? 1 : random.between(2, 14), cut = random.between(0, 8);
  const float gain = random.pick({1.0f, 1.0f, 1e-4f});  // the last makes halves subnormal
  const Weights weights = random_weights(random, Precision(number % 4), inputs, outputs, gates, gain);
  Values x = random.values(rows * inputs);
  const float last = random.pick({0.0f, 1.0f, -1.0f});  // a last row of the most extreme levels, or of none
  if (random.one_in(3)) std::fill_n(x.end() - inputs, inputs, last);
  std::vector<std::vector<Output>> wanted;
  for (Index row = 0; row < rows; ++row) wanted.push_back(reference_product(weights, &x[row * inputs]));

  for (const Kernels* kernels : tables) {
    Guarded memory;
    const Chain chain{{pack(weights, kernels->lanes, memory)}};
    const std::vector<Index> order = packed_order(outputs, kernels->lanes, gates);
    const Index stride = order.size(), panels = panel_count(*kernels, outputs), middle = (panels - 1) * cut / 8;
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
