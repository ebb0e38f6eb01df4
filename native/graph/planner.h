// Works out a graph's shapes, views and memory for one shape of call, so that a call only runs what is left.
#pragma once

#include <functional>
#include <variant>

#include "executor/network.h"
#include "graph/fusion.h"

namespace leanlstm {

using Runner = std::variant<const Network*, const Affine*>;

using Tensors = std::vector<Tensor>;

// The values of an input or an output, where they must be copied between the caller's array and a buffer.
struct Transfer {
  Index port;
  Element element;
  Index count;
  Address address;
};

// Immutable, so threads share it. Where a shape or a branch depends on a call's values, the plan is a question: its
// steps compute just those few numbers, as its one output, and the next plan is made for their values.
struct Plan {
  bool is_question = false;
  Tensors outputs;  // all dense
  std::vector<Transfer> reads, writes;
  std::vector<Step> steps;
  std::vector<Place> places;
  std::vector<Buffer<char>> known;
  Index bytes = 0;  // of a call's memory
};

// An input of one call, dense. It need not be aligned.
struct Given {
  const void* data;
  Index rank, shape[kMostAxes];

  Index size() const {
    Index count = 1;
    for (Index axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }
};

inline bool has_shape_of(const Given& one, const Given& other) {
  bool is_alike = one.rank == other.rank;
  for (Index axis = 0; is_alike && axis < one.rank; ++axis) is_alike = one.shape[axis] == other.shape[axis];
  return is_alike;
}

void require_shape_of(const Port& port, const Given& given);

// What operators plan with. A small node whose inputs are all known runs at once, and so its outputs are known too.
class Planner {
 public:
  // `body` stands in for the graph's own. Only the shapes of `inputs` are read. `answers` has the outputs of the
  // earlier questions, one after another.
  static Plan plan(const Graph& graph, const Block& body, const std::vector<Runner>& parts, const Kernels& kernels,
                   const Given* inputs, const std::vector<Whole>& answers);

  const Kernels& kernels;
  const Index threads;

  const Node& node() const { return *node_; }
  const Runner& part() const { return parts_[node_->part]; }
  bool is_last_layer() const { return node_ == last_layer_; }

  // Dense, and not yet written.
  Tensor make(Type type, const Shape& shape);
  // The same with its axes in memory as those of `like`, which has as many.
  Tensor make_like(Type type, const Shape& shape, const Tensor& like);
  Tensor known(const Shape& shape, const std::vector<Whole>& values);
  Tensor zero(Type type);
  bool is_known(const Tensor& tensor) const { return plan_.places[tensor.start.buffer].fixed; }
  Index values_in_buffer_of(const Tensor& tensor) const {
    return is_known(tensor) ? 0 : lives_[tensor.start.buffer].values;
  }
  std::vector<Whole> values_of(const Tensor& known) const;
  const Whole* data_of(const Tensor& known) const { return frame().at<Whole>(known.start); }
  Whole value_of(const Tensor& known) const;

  // Adds a step that writes `result`, unless that is empty.
  void emit(const Tensor& result, Step step) { result.size() ? emit(std::move(step)) : void(); }
  void emit(Step step);
  // The same for a layer and for an element-wise operator, which join in one step where they follow each other.
  void emit_layer(const Tensor& result, Producer producer, bool takes_streams = false);
  void emit_elementwise(Elementwise op, const Tensor& a, const Tensor& b, const Tensor& result);
  // The same for a step that touches only what is known, whatever else its node reads.
  void run_now(const Tensor& result, const Step& step) const { result.size() ? step(frame()) : void(); }
  // In a loop, each side moves on by so many values a step.
  void copy(const Tensor& from, const Tensor& to, Index from_stride = 0, Index to_stride = 0);
  Tensor dense(const Tensor& tensor);
  // An input that the node may overwrite: itself if nothing will read its buffer again, and otherwise a copy.
  Tensor writable(const Tensor& input);
  Tensor reshaped(const Tensor& tensor, const Shape& shape);

  // The steps that `plan` adds, which the node is to repeat. All that it makes itself lasts for the whole loop.
  std::vector<Step> repeated(const std::function<void()>& plan);
  Tensors follow(const Block& body, const Tensors& arguments);

 private:
  struct Life {
    Index values, bytes, first, last;
    Index reads = 0;  // that are still to come, through any view
  };

  struct Fusion {
    std::shared_ptr<FusedStep> step;
    Index first, last;
  };

  struct Question {
    Tensor asked;
  };
  struct TooLargeToKeep {};

  Planner(const Graph& graph, const std::vector<Runner>& parts, const Kernels& kernels,
          const std::vector<Whole>& answers);
  Tensor add_buffer(Type type, const Shape& shape, char* fixed);
  Tensor make_known(Type type, const Shape& shape);
  void count_reads(const Block& block);
  void define(Index value, Tensor tensor);
  void open_fusion(const Tensor& result, Producer producer = {}, bool takes_streams = false);
  // A loop runs in a question as a whole, or not at all.
  bool decides() const { return node_ && node_->decides && loops_.empty(); }
  Tensors follow(const Block& block);
  Tensors apply(const Node& node);
  Tensor answer(const Tensor& asked);
  void ask(const Tensor& asked);
  void lay_out();
  void place_output(const Tensor& result, const Port& port);
  Frame frame() const { return {plan_.places.data(), &workspace_, nullptr}; }

  const std::vector<Runner>& parts_;
  const std::vector<Whole>& answers_;
  mutable Workspace workspace_;  // for the nodes that run at once
  Plan plan_;
  std::vector<Step> deciding_steps_;
  Tensors values_;
  std::vector<Index> reads_;  // of each value
  std::vector<Life> lives_;
  std::vector<Fusion> fusions_;
  std::vector<Index> loops_;  // when each of those around the node began
  const Node *node_ = nullptr, *last_layer_ = nullptr;
  Index time_ = 0, known_bytes_ = 0, answered_ = 0;
  bool folding_ = false, fusing_ = false;  // the second while the last step is the last of the fusions
};

}  // namespace leanlstm
