// A whole model: operators on numbered values, some of which run a network or an affine map.
#pragma once

#include <optional>
#include <string_view>

#include "executor/scratch.h"
#include "graph/tensor.h"

namespace leanlstm {

struct Operator;
struct Node;

// Nodes in the order in which they run, and the values that they give. A loop gives its body the arguments.
struct Block {
  std::vector<Node> nodes;
  std::vector<Index> results, arguments;
};

constexpr Index kAbsent = -1;

struct Node {
  const Operator* op;
  std::string label;
  std::vector<Index> inputs, outputs;
  Index part = kAbsent;
  std::vector<Block> branches;  // two, or the body of a loop
  bool decides = false;         // a shape or a branch depends on its values
  // See shortcuts.h.
  bool by_ids = false, unpadded = false;
};

// The types that a caller passes and gets.
enum class Element { float32, int32, int64, flag };
constexpr const char* kElementNames[] = {"float32", "int32", "int64", "bool"};

constexpr std::size_t kMostPorts = 256;  // inputs, and outputs

constexpr Index bytes_of(Element element) { return element == Element::int64 ? 8 : element == Element::flag ? 1 : 4; }
constexpr Type type_of(Element element) { return element == Element::float32 ? Type::real : Type::whole; }

struct Port {
  std::string name, label;  // the second is for messages
  Element element;
  std::optional<Shape> shape;  // a size of -1 is any
  bool decides = false;        // a shape or a branch depends on its values
};

struct Constant {
  Index value;
  Type type;
  Shape shape;
  Buffer<char> data;
};

// The inputs are the first values.
struct Graph {
  Graph() = default;
  Graph(Graph&&) = default;

  std::vector<Port> inputs, outputs;
  std::vector<Constant> constants;
  Block body;
  Index values = 0, parts = 0;
};

// Checks all that does not depend on the shapes of a call. Throws std::invalid_argument with the reason.
Graph read_graph(std::string_view json, const Arrays& arrays);

}  // namespace leanlstm
