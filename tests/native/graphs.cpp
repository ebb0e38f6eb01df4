// Graphs that grow by random nodes. Most of those make no sense, and must be refused; the others must run alike.
#include "cases.h"
#include "description.h"
#include "graph/model.h"
#include "graph/operators.h"

namespace leanlstm::sweep {
namespace {

constexpr Index kTries = 150, kMostResult = 3000;

class GrowingGraph {
 public:
  explicit GrowingGraph(Index number) : random_(number), shape_{random_.size(3), random_.size(5), random_.size(20)} {
    x_ = random_.values(checked_size(shape_));
    const Json port{{"name", "x"}, {"dtype", "float32"}, {"shape", nullptr}};
    entry_ = {{"inputs", {port}}, {"outputs", {port}}, {"constants", Json::array()}, {"parts", Json::array()}};
    entry_["body"] = {{"nodes", Json::array()}, {"results", {0}}};
  }

  // Keeps the node only if the graph still runs.
  void try_node(const Operator& op, const Kernels& kernels) {
    const Json before = entry_;
    Json node{{"op", op.name}, {"label", ""}, {"inputs", Json::array()}, {"outputs", Json::array()}};
    for (Index input = 0; !op.takes(input) || (op.repeats() && random_.one_in(2)); ++input) {
      const bool whole = !op.accepts(input, Type::real);
      node["inputs"].push_back(op.is_optional(input) && random_.one_in(2) ? Json()
                               : whole ? Json(numbers())
                                       : Json(made_.end()[-random_.between(1, std::min<Index>(made_.size(), 3))]));
    }
    const Index first = values_;
    for (Index left = op.outputs ? op.outputs : random_.between(1, 3); left--;) node["outputs"].push_back(values_++);
    entry_["body"]["nodes"].push_back(node);
    entry_["body"]["results"] = {first};
    try {
      if (!run(kernels).empty()) return made_.push_back(first);
    } catch (const std::invalid_argument&) {
    }
    entry_ = before;
  }

  // Makes the graph's last few nodes the body of a loop, which carries or takes the rows of an earlier value.
  void try_loop(const Kernels& kernels) {
    const Json before = entry_;
    Json& nodes = entry_["body"]["nodes"];
    const Index count = random_.between(0, std::min<Index>(nodes.size(), 4)), given = made_.end()[-1 - count];
    const Index argument = values_++, output = values_++;
    Json body{{"nodes", Json(nodes.end() - count, nodes.end())}, {"results", {count ? made_.back() : argument}}};
    body["arguments"] = {argument};
    for (Json& node : body["nodes"])
      std::replace(node["inputs"].begin(), node["inputs"].end(), Json(given), Json(argument));
    nodes.erase(nodes.end() - count, nodes.end());
    const Json inputs{constant({}, {random_.between(0, 3)}), constant({}, {random_.between(0, 1)}), given};
    entry_["body"]["nodes"].push_back(
        {{"op", "scan"}, {"label", ""}, {"inputs", inputs}, {"outputs", {output}}, {"branches", {body}}});
    entry_["body"]["results"] = {output};
    try {
      if (!run(kernels).empty()) return made_.resize(made_.size() - count), made_.push_back(output);
    } catch (const std::invalid_argument&) {
    }
    entry_ = before;
  }

  Values run(const Kernels& kernels) const {
    const Graph graph = read_graph(entry_.dump(), description_.arrays);
    const Model model(graph, {}, kernels);
    Guarded memory;
    const Given input{memory.copy(x_), 3, {shape_[0], shape_[1], shape_[2]}};
    const auto plan = model.plan(&input);
    const Index count = plan->outputs[0].size();
    if (count > kMostResult || plan->bytes > 100 * kMostResult) return {};
    void* const y = memory.zeros<float>(count);
    model.run(*plan, &input, &y);
    return {static_cast<float*>(y), static_cast<float*>(y) + count};
  }

 private:
  Index numbers() {
    std::vector<Whole> values(random_.pick({1, 1, 1, 2, 3, 3, 6}));
    for (Whole& value : values) {
      value = random_.one_in(20) ? random_.pick({INT64_MIN, INT64_MAX, Whole(1) << 31}) : random_.between(-1, 2);
    }
    const Shape shape = values.size() == 1 && random_.one_in(2) ? Shape{} : Shape{Index(values.size())};
    return constant(shape, values);
  }

  Index constant(const Shape& shape, const std::vector<Whole>& values) {
    entry_["constants"].push_back({{"value", values_}, {"array", description_.store("int64", shape, values.data())}});
    return values_++;
  }

  Random random_;
  Shape shape_;
  Values x_;
  Description description_;
  Json entry_;
  std::vector<Index> made_{0};
  Index values_ = 1;
};

}  // namespace

void check_graph(Index number, const Tables& tables) {
  // Without arithmetic, every instruction set must give the same bits.
  const bool exact = number % 2;
  Operators choices = movement_operators();
  const Operators indexing = indexing_operators();
  choices.insert(choices.end(), indexing.begin(), indexing.end());
  for (const Operators& more :
       {arithmetic_operators(), reduction_operators(), window_operators(), fourier_operators()}) {
    if (!exact) choices.insert(choices.end(), more.begin(), more.end());
  }
  GrowingGraph graph(number);
  Random random(number + 1);
  for (Index tries = 0; tries < kTries; ++tries) {
    graph.try_node(choices[random.between(0, choices.size() - 1)], *tables[0]);
    if (random.one_in(4)) graph.try_loop(*tables[0]);
  }
  const Values wanted = graph.run(*tables[0]);
  for (const Kernels* kernels : tables) {
    const Values found = graph.run(*kernels);
    if (found.size() != wanted.size()) throw std::runtime_error("a graph's output has another size");
    if (exact) expect_all_near(*kernels, "a graph", found, wanted, 0);
  }
}

}  // namespace leanlstm::sweep
