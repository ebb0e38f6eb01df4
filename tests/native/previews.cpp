// A map that stands alone, on several threads, and as a preview whose largest outputs are computed again.
#include "cases.h"
#include "description.h"

namespace leanlstm::sweep {
namespace {

Values run(const Affine& affine, const Values& x) {
  Guarded memory;
  const Index rows = x.size() / affine.inputs, count = rows * affine.map.outputs();
  float* y = memory.zeros<float>(count);
  affine.run({memory.copy(x), 1, rows, 0, affine.inputs}, y);
  return {y, y + count};
}

// Of equal values the first count as larger, and a NaN is never chosen.
void correct_largest(float* row, Index count, const std::vector<Output>& exact, const Values& bias) {
  Values left(row, row + bias.size());
  for (; count > 0 && !std::isnan(left[0]); --count) {
    const Index output = std::max_element(left.begin(), left.end()) - left.begin();
    left[output] = -INFINITY;
    row[output] = exact[output].value + bias[output];
  }
}

}  // namespace

void check_preview(Index number, const Tables& tables) {
  Random random(number);
  const bool tall = random.one_in(8);  // more rows than one chunk
  const Index inputs = random.size(20), outputs = random.size(tall ? 40 : 700), rows = tall ? 200 : random.size(5);
  const Index exact = random.size(std::min<Index>(outputs, 20)), threads = random.between(2, 4);
  const Weights rough = random_weights(random, Precision(number % 4), inputs, outputs, 0);
  const Weights fine = random_weights(random, Precision::float32, Form::dense, inputs, outputs, 0);
  const Values bias = random.values(outputs, random.pick({0.0f, 1.0f}));  // without one, empty strips tie
  Values x = random.values(rows * inputs);
  if (rough.form == Form::dense && random.one_in(3)) x.back() = NAN;

  Description description;
  Json plain{{"kind", "affine"}, {"map", Json::array()}, {"bias", description.floats(bias, {outputs})}},
      previewed = plain;
  description.append(plain["map"], rough);
  description.append(previewed["map"], fine);
  previewed["preview"] = {{"map", plain["map"]}, {"exact", exact}};

  for (const Kernels* kernels : tables) {
    auto affine = description.packed<stored::Affine>(plain, *kernels);
    Values wanted = run(affine, x);
    affine.threads = threads, affine.parallel_rows = 1;
    expect_all_near(*kernels, "several threads against one", run(affine, x), wanted, 0);
    for (Index row = 0; row < rows; ++row) {
      correct_largest(&wanted[row * outputs], exact, reference_product(fine, &x[row * inputs]), bias);
    }
    affine = description.packed<stored::Affine>(previewed, *kernels);
    affine.threads = threads, affine.parallel_rows = 1;
    expect_all_near(*kernels, "a preview", run(affine, x), wanted, 1e-5);
  }
}

}  // namespace leanlstm::sweep
