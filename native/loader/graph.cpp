#include "graph/graph.h"

#include <algorithm>

#include "graph/operators.h"
#include "loader/manifest.h"

namespace leanlstm {
namespace {

constexpr Index kMostGraphValues = 1 << 18, kMostNesting = 16, kLongestReason = 1000;

const Json& list_in(const Json& entry, const char* key) {
  if (!entry[key].is_array()) refuse("the graph's '", key, "' must be a list");
  return entry[key];
}

Index number_of(const Json& value) {
  if (!is_between(value, 0, kMostGraphValues - 1)) {
    refuse("the graph refers to ", shown(value), ", where a number under ", kMostGraphValues, " belongs");
  }
  return value.get<Index>();
}

Port port_of(const Json& entry) {
  check_fields(entry, "an input or output", {"name", "dtype", "shape"});
  const auto* name = std::find_if(std::begin(kElementNames), std::end(kElementNames),
                                  [&](const char* each) { return entry["dtype"] == each; });
  if (!entry["name"].is_string()) refuse("an input or output is called ", shown(entry["name"]));
  if (name == std::end(kElementNames)) refuse(shown(entry["name"]), " has the unknown type ", shown(entry["dtype"]));
  Port port{entry["name"], shown(entry["name"]), Element(name - kElementNames), {}};
  if (entry["shape"].is_null()) return port;
  port.shape.emplace();
  if (Index(entry["shape"].size()) > kMostAxes)
    refuse(port.label, " has more than ", kMostAxes, " axes, which is the limit");
  for (const Json& size : list_in(entry, "shape")) {
    if (!size.is_null() && !is_between(size, 0, kMostValues)) refuse(port.label, " has a size of ", shown(size));
    port.shape->push_back(size.is_null() ? -1 : size.get<Index>());
  }
  return port;
}

class Reader {
 public:
  Graph read(const Json& entry, const Arrays& arrays) {
    check_fields(entry, "the graph", {"inputs", "outputs", "constants", "parts", "body"});
    if (std::max(list_in(entry, "inputs").size(), list_in(entry, "outputs").size()) > kMostPorts) {
      refuse("it has more than ", Index(kMostPorts), " inputs or outputs, which is the limit");
    }
    graph_.parts = list_in(entry, "parts").size();
    for (const Json& port : list_in(entry, "inputs")) {
      define(graph_.inputs.size());
      graph_.inputs.push_back(port_of(port));
    }
    for (const Json& port : list_in(entry, "outputs")) graph_.outputs.push_back(port_of(port));
    std::vector<const Array*> used;
    for (const Json& constant : list_in(entry, "constants")) {
      check_fields(constant, "a constant", {"value", "array"});
      used.push_back(&array_of(constant["array"], arrays));
    }
    std::sort(used.begin(), used.end());
    if (std::adjacent_find(used.begin(), used.end()) != used.end()) refuse("two constants have the same array");
    for (const Json& constant : entry["constants"])
      add_constant(constant["value"], array_of(constant["array"], arrays));
    graph_.body = block_of(entry["body"], graph_.outputs.size(), 0);
    graph_.values = states_.size();
    std::vector<bool> deciding(graph_.values);
    mark_deciding(graph_.body, deciding);
    for (std::size_t at = 0; at < graph_.inputs.size(); ++at) graph_.inputs[at].decides = deciding[at];
    return std::move(graph_);
  }

 private:
  enum State : char { kUnused, kVisible, kOutOfScope };

  Index define(const Json& value) {
    const Index number = number_of(value);
    if (number >= Index(states_.size())) states_.resize(number + 1, kUnused);
    if (states_[number] != kUnused) refuse("the graph makes the value ", number, " twice");
    states_[number] = kVisible;
    return number;
  }

  Index use(const Json& value) const {
    const Index number = number_of(value);
    if (number >= Index(states_.size()) || states_[number] != kVisible) {
      refuse("the graph reads the value ", number, " where nothing has made it");
    }
    return number;
  }

  void add_constant(const Json& value, const Array& array) {
    if (array.dtype != "float32" && array.dtype != "int64") refuse("a constant must be float32 or int64");
    checked_size(array.shape);
    Constant constant{define(value), array.dtype == "float32" ? Type::real : Type::whole, array.shape, {}};
    constant.data.reserve(array.bytes + 1);
    std::copy_n(array.data, array.bytes, constant.data.data());
    graph_.constants.push_back(std::move(constant));
  }

  Block block_of(const Json& entry, std::size_t results, Index depth, std::size_t arguments = 0) {
    if (depth > kMostNesting) refuse("its branches are nested more than ", kMostNesting, " deep, which is the limit");
    check_fields(entry, "a block", {"nodes", "results"}, {"arguments"});
    Block block;
    if (entry.contains("arguments")) {
      for (const Json& value : list_in(entry, "arguments")) block.arguments.push_back(define(value));
    }
    if (block.arguments.size() != arguments) refuse("a block must take ", Index(arguments), " arguments");
    for (const Json& node : list_in(entry, "nodes")) block.nodes.push_back(node_of(node, depth));
    for (const Json& value : list_in(entry, "results")) block.results.push_back(use(value));
    if (block.results.size() != results) refuse("a block must give ", Index(results), " results");
    for (const Node& node : block.nodes) {
      for (const Index value : node.outputs) states_[value] = kOutOfScope;
    }
    for (const Index value : block.arguments) states_[value] = kOutOfScope;
    return block;
  }

  Node node_of(const Json& entry, Index depth) {
    check_fields(entry, "a node", {"op", "label", "inputs", "outputs"}, {"part", "branches"});
    Node node{entry["op"].is_string() ? operator_named(entry["op"].get<std::string>()) : nullptr,
              shown(entry["label"], entry["op"] == "require" ? kLongestReason : kLongestShown),
              {},
              {},
              kAbsent,
              {}};
    if (!node.op) refuse("it has the operator ", shown(entry["op"]), ", which this release lacks");
    const Operator& op = *node.op;
    const Index inputs = list_in(entry, "inputs").size(), outputs = list_in(entry, "outputs").size();
    if (!op.takes(inputs) || (op.outputs ? outputs != op.outputs : outputs == 0)) {
      refuse("the operator ", op.name, " cannot have ", inputs, " inputs and ", outputs, " outputs");
    }
    for (const Json& value : entry["inputs"]) {
      node.inputs.push_back(value.is_null() && op.is_optional(node.inputs.size()) ? kAbsent : use(value));
    }
    const Index blocks = op.branches() ? 2 : op.loops(), arguments = op.loops() ? inputs - op.settings : 0;
    if (entry.contains("part") != op.has_part || entry.contains("branches") != (blocks > 0)) {
      refuse("the node ", node.label, " has a part or branches where ", op.name, " has none, or lacks them");
    }
    if (op.has_part && (node.part = number_of(entry["part"])) >= graph_.parts) refuse(node.label, " lacks its part");
    if (blocks) {
      if (Index(list_in(entry, "branches").size()) != blocks) refuse(node.label, " must have ", blocks, " branches");
      for (const Json& each : entry["branches"]) node.branches.push_back(block_of(each, outputs, depth + 1, arguments));
    }
    for (const Json& value : entry["outputs"]) node.outputs.push_back(define(value));
    return node;
  }

  // Marks the values that shapes and branches depend on, and the nodes that make them, from the last node back.
  static void mark_deciding(Block& block, std::vector<bool>& deciding) {
    for (auto node = block.nodes.rbegin(); node != block.nodes.rend(); ++node) {
      node->decides = std::any_of(node->outputs.begin(), node->outputs.end(), [&](Index v) { return deciding[v]; });
      for (Block& branch : node->branches) {
        for (std::size_t at = 0; at < branch.results.size(); ++at) {
          if (node->op->loops() ? node->decides : deciding[node->outputs[at]]) deciding[branch.results[at]] = true;
        }
        mark_deciding(branch, deciding);
      }
      for (std::size_t at = 0; at < node->inputs.size(); ++at) {
        const bool needed = node->op->must_know(at) || (node->decides && node->op->reads_values(at));
        if (needed && node->inputs[at] != kAbsent) deciding[node->inputs[at]] = true;
      }
    }
  }

  Graph graph_;
  std::vector<State> states_;
};

}  // namespace

Graph graph_of(const Json& entry, const Arrays& arrays) { return Reader().read(entry, arrays); }

Graph read_graph(std::string_view json, const Arrays& arrays) { return graph_of(parse_json(json), arrays); }

}  // namespace leanlstm
