// Convolutions and pooling of any geometry, through a graph, against their definition.
#include "cases.h"
#include "description.h"
#include "graph/model.h"

namespace leanlstm::sweep {
namespace {

// Winograd's method takes only the `plain` ones.
Sweep random_sweep(Random& random, bool plain) {
  Sweep sweep;
  sweep.size = plain ? 3 : random.between(1, 4);
  sweep.step = plain ? 1 : random.pick({1, 1, 1, 2, 3}), sweep.dilation = random.between(1, 2);
  sweep.before = random.between(0, 2), sweep.count = random.between(plain ? 6 : 1, 15);
  sweep.length = std::max<Index>(1, sweep.place(sweep.count - 1, sweep.size - 1) + 1 - random.between(0, 2));
  return sweep;
}

Index after(const Sweep& sweep) { return sweep.place(sweep.count - 1, sweep.size - 1) + 1 - sweep.length; }

}  // namespace

void check_convolution(Index number, const Tables& tables) {
  Random random(number);
  const bool plain = number % 4 == 0, has_map = number % 4 < 3;
  const std::string op = has_map ? "convolve" : random.pick({"depthwise", "pool_sum", "pool_largest"});
  const Sweep down = random_sweep(random, plain), across = random_sweep(random, plain);
  const Index images = random.between(1, 2), taps = down.size * across.size;
  const Index own = plain * 12 + random.size(20), groups = has_map && !plain ? random.between(1, 3) : 1;
  const Index channels = groups * own, each = has_map ? plain * 12 + random.size(36) : own, outputs = groups * each;
  const Values x = random.values(images * down.length * across.length * channels), bias = random.values(outputs);
  const Values filter = random.values(taps * own);
  const auto precision = plain || random.one_in(2) ? Precision::float32 : Precision(random.between(0, 4));
  const Weights weights = random_weights(random, precision, Form::dense, taps * own, outputs, 0);

  const bool planar = random.one_in(2);  // then x is (images, channels, rows, columns)
  Values wanted, row(taps * own);
  for (Index pixel = 0; pixel < images * down.count * across.count; ++pixel) {
    for (Index group = 0; group < groups; ++group) {
      for (Index at = 0; at < taps * own; ++at) {
        const Index high = down.place(pixel / across.count % down.count, at / own / across.size);
        const Index wide = across.place(pixel % across.count, at / own % across.size);
        const Index image = pixel / across.count / down.count, plane = down.length * across.length;
        const Index place = high * across.length + wide, channel = group * own + at % own;
        const Index index = image * plane * channels + (planar ? channel * plane + place : place * channels + channel);
        const float outside = op == "pool_largest" ? -INFINITY : 0;
        row[at] = down.has(high) && across.has(wide) ? x[index] : outside;
      }
      const auto products = reference_product(weights, has_map ? row.data() : filter.data());
      for (Index output = group * each; output < (group + 1) * each; ++output) {
        float total = has_map ? products[output].value + bias[output] : op == "pool_largest" ? -INFINITY : 0;
        for (Index at = output; !has_map && at < taps * own; at += own) {
          total =
              op == "pool_largest" ? std::max(total, row[at]) : total + row[at] * (op == "pool_sum" ? 1 : filter[at]);
        }
        wanted.push_back(std::max(total, -0.25f));
      }
    }
  }

  Description description;
  const Whole window[] = {down.size, down.step, down.dilation, across.size, across.step, across.dilation};
  const Whole pads[] = {down.before, across.before, after(down), after(across)};
  const Whole order[] = {0, 1 + planar, 2 + planar, planar ? 1 : 3};
  const Json port{{"name", "x"}, {"dtype", "float32"}, {"shape", nullptr}};
  Json entry{{"inputs", {port}}, {"outputs", {port}}, {"constants", Json::array()}, {"parts", Json::array()}};
  for (const Json& array : {description.store("int64", {6}, window), description.store("int64", {4}, pads),
                            description.floats(filter, {taps, 1, own}), description.floats({-0.25f}, {}),
                            description.store("int64", {4}, order)}) {
    entry["constants"].push_back({{"value", entry["constants"].size() + 1}, {"array", array}});
  }
  Json layer{{"op", op}, {"label", ""}, {"inputs", {8, 1, 2}}, {"outputs", {7}}};
  if (op == "depthwise") layer["inputs"] = {8, 1, 2, 3, nullptr};
  if (has_map) layer["part"] = 0, entry["parts"] = {"map"};
  const Json epilogue{{"op", "maximum"}, {"label", ""}, {"inputs", {7, 4}}, {"outputs", {6}}};
  const Json turned{{"op", "transpose"}, {"label", ""}, {"inputs", {0, 5}}, {"outputs", {8}}};
  entry["body"] = {{"nodes", {turned, layer, epilogue}}, {"results", {6}}};
  const Graph graph = read_graph(entry.dump(), description.arrays);

  Description of_part;
  Json part{{"kind", "affine"}, {"map", Json::array()}, {"bias", of_part.floats(bias, {outputs})}};
  of_part.append(part["map"], weights);
  if (groups > 1) part["groups"] = groups;
  for (const Kernels* kernels : tables) {
    auto affine = of_part.packed<stored::Affine>(part, *kernels);
    affine.threads = random.between(1, 3), affine.parallel_rows = 1;
    const Model model(graph, has_map ? std::vector<Runner>{&affine} : std::vector<Runner>{}, *kernels);
    Guarded memory;
    Given input{memory.copy(x), 4, {images, down.length, across.length, channels}};
    if (planar) std::rotate(input.shape + 1, input.shape + 3, input.shape + 4);
    const auto plan = model.plan(&input);
    if (plan->outputs[0].size() != Index(wanted.size())) throw std::runtime_error("a convolution has another size");
    float* const y = memory.zeros<float>(wanted.size());
    void* const results = y;
    model.run(*plan, &input, &results);
    expect_all_near(*kernels, op.c_str(), {y, y + wanted.size()}, wanted, 1e-4);
  }
}

}  // namespace leanlstm::sweep
