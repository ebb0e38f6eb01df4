#include "graph/shortcuts.h"

#include <algorithm>

#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr int kMostPassed = 16;  // nodes between a layer and its readers

bool is(const Node& node, std::string_view name) { return node.op->name == name; }

// Where the features of a value lie.
struct Features {
  Index axis, rank;

  bool are_last() const { return axis == rank - 1; }
};

// Only the outermost block is searched.
class Finder {
 public:
  Finder(const Graph& graph, const std::vector<Runner>& parts)
      : body(graph.body), parts_(parts), constants_(graph.values), readers_(graph.values) {
    for (const Constant& each : graph.constants) constants_[each.value] = &each;
    for (Node& node : body.nodes) note_reads(node, &node);
    for (const Index value : body.results) readers_[value].push_back(nullptr);
    for (Node& node : body.nodes) {
      if (is(node, "gather")) pass_ids(node);
      if (is(node, "recurrent")) leave_unpadded(node);
    }
  }

  Block body;

 private:
  void note_reads(const Node& node, Node* reader) {
    for (const Index value : node.inputs) {
      if (value != kAbsent) readers_[value].push_back(reader);
    }
    for (const Block& branch : node.branches) {
      for (const Node& inner : branch.nodes) note_reads(inner, nullptr);
      for (const Index value : branch.results) readers_[value].push_back(nullptr);
    }
  }

  template <class Part>
  const Part* part_of(const Node& node) const {
    const auto* found = node.part == kAbsent ? nullptr : std::get_if<const Part*>(&parts_[node.part]);
    return found ? *found : nullptr;
  }

  // Empty unless that input is a constant of whole numbers.
  Shape numbers(const Node& node, Index input) const {
    const Constant* found = node.inputs[input] == kAbsent ? nullptr : constants_[node.inputs[input]];
    if (!found || found->type != Type::whole || checked_size(found->shape) > kMostAxes) return {};
    const auto* values = reinterpret_cast<const Whole*>(found->data.data());
    return {values, values + checked_size(found->shape)};
  }

  // Those of the node's output, if it treats each feature of its first input alike and keeps them all.
  std::optional<Features> passed(const Node& node, Features given) const {
    if (is(node, "transpose")) {
      const Shape order = numbers(node, 1);
      const Index axis = std::find(order.begin(), order.end(), given.axis) - order.begin();
      return axis < Index(order.size()) ? std::optional(Features{axis, given.rank}) : std::nullopt;
    }
    const bool picks = is(node, "gather") && numbers(node, 1).size() == 1 && constants_[node.inputs[1]]->shape.empty();
    const bool drops = picks || is(node, "squeeze"),
               reduces = is(node, "largest") || is(node, "sum") || is(node, "mean");
    const Shape axes = picks               ? numbers(node, 2)
                       : is(node, "slice") ? numbers(node, 3)
                       : drops || reduces  ? numbers(node, 1)
                                           : Shape{};
    Features result = given;
    for (Index axis : axes) {
      axis += (axis < 0) * given.rank;
      if (axis == given.axis) return std::nullopt;
      if (drops) --result.rank, result.axis -= axis < given.axis;
    }
    return axes.empty() ? std::nullopt : std::optional(result);
  }

  // Whether `value` reaches nothing but nodes that `accepts`, as their first input and with its features last.
  template <class Accepts>
  bool ends_in(Index value, Features features, const Accepts& accepts, std::vector<Node*>& ends, int depth = 0) const {
    return std::all_of(readers_[value].begin(), readers_[value].end(), [&](Node* reader) {
      if (!reader || reader->inputs[0] != value ||
          std::count(reader->inputs.begin(), reader->inputs.end(), value) > 1) {
        return false;
      }
      if (features.are_last() && accepts(*reader)) return ends.push_back(reader), true;
      const auto next = depth < kMostPassed ? passed(*reader, features) : std::nullopt;
      return next && ends_in(reader->outputs[0], *next, accepts, ends, depth + 1);
    });
  }

  void pass_ids(Node& gather) {
    const Constant* table = constants_[gather.inputs[0]];
    if (!table || table->type != Type::real || table->shape.size() != 2 || numbers(gather, 2) != Shape{0}) return;
    const auto has_table = [&](const Cell& cell) {
      return table->shape == Shape{cell.memo.entries, cell.memo.inputs} && !cell.memo.empty() &&
             !std::memcmp(table->data.data(), cell.memo.keys, checked_size(table->shape) * sizeof(float));
    };
    const auto accepts = [&](const Node& node) {
      const Network* network = is(node, "recurrent") ? part_of<Network>(node) : nullptr;
      return network && std::all_of(network->layers[0].begin(), network->layers[0].end(), has_table);
    };
    // Only a transposition may come between, and then both have three axes or the call is refused anyway.
    const auto& readers = readers_[gather.outputs[0]];
    Node* next = readers.size() == 1 ? readers[0] : nullptr;
    if (next && is(*next, "transpose") && numbers(*next, 1) == Shape{1, 0, 2} &&
        readers_[next->outputs[0]].size() == 1) {
      next = readers_[next->outputs[0]][0];
    }
    std::vector<Node*> ends;
    if (next && accepts(*next) && ends_in(gather.outputs[0], {2, 3}, accepts, ends))
      gather.by_ids = next->by_ids = true;
  }

  void leave_unpadded(Node& recurrent) {
    const Network* network = part_of<Network>(recurrent);
    if (!network) return;
    std::vector<std::int32_t> places;
    for (const Cell& cell : network->layers.back()) {
      if (!cell.places) return;
      const Index first = places.empty() ? 0 : cell.width;
      for (Index unit = 0; unit < cell.hidden; ++unit) places.push_back(first + cell.places[unit]);
    }
    const auto accepts = [&](const Node& node) {
      const Affine* affine = is(node, "linear") ? part_of<Affine>(node) : nullptr;
      return affine && affine->places && affine->inputs == network->outputs() &&
             std::equal(places.begin(), places.end(), affine->places, affine->places + affine->map.inputs());
    };
    std::vector<Node*> ends{&recurrent};
    if (!ends_in(recurrent.outputs[0], {2, 3}, accepts, ends)) return;
    for (Node* each : ends) each->unpadded = true;
  }

  const std::vector<Runner>& parts_;
  std::vector<const Constant*> constants_;
  std::vector<std::vector<Node*>> readers_;  // null stands for a branch or an output
};

}  // namespace

Block with_shortcuts(const Graph& graph, const std::vector<Runner>& parts) { return Finder(graph, parts).body; }

}  // namespace leanlstm
