// Sequences of calls of a model, each with its state, and one call of any number of them.
#pragma once

#include "graph/model.h"

namespace leanlstm {

// The state of one stream, and no more, since a server has thousands. For one thread at a time.
class Stream {
 public:
  // `fed_by` has, for each input, the output that feeds it or kAbsent. Both must outlive it. It starts as zeros.
  Stream(const Model& model, const std::vector<Index>& fed_by);

  const Model& model() const { return *model_; }
  const std::vector<Index>& fed_by() const { return *fed_by_; }

  // Puts its state in the place of each input of rank kAbsent. One whose shape is unknown stays so.
  void fill(Given* inputs) const;
  // Takes its state from those of `inputs` that are state. It allocates only for more than it has held.
  void keep(const Given* inputs);
  // The same for values from elsewhere, which are checked. Zeros stand for those of rank kAbsent.
  void start(const Given* inputs);
  void reset();
  // It changes whenever `keep` is called. While it does not, all that `fill` gave stays where it is.
  Index revision() const { return revision_; }

 private:
  const Model* model_;
  const std::vector<Index>* fed_by_;
  std::vector<Whole> shapes_;  // for each state, its rank or kAbsent, and its sizes
  std::vector<Whole> values_;
  Index revision_ = 0;
};

// One call of each of some streams of one model. It keeps its memory for the next.
class StreamCall {
 public:
  using FindPlan = std::function<std::shared_ptr<const Plan>(const Given* inputs)>;

  // With `has_axis`, an input has a row for each stream, unless it has just the axes of one call and so goes to all.
  // One of rank kAbsent is each stream's own state. Gives a plan with the shapes of one stream's outputs.
  const Plan& plan(const Stream& any, Stream* const* streams, Index count, const Given* inputs, bool has_axis,
                   const FindPlan& find);
  // Each output has a row for each stream, also those of the state. A failure leaves every state as it was.
  void run(void* const* outputs, Workspace& workspace);

 private:
  Stream* const* streams_ = nullptr;
  Index count_ = 0;
  std::vector<Given> inputs_;                                         // by stream and port
  std::vector<std::pair<Index, std::shared_ptr<const Plan>>> plans_;  // each from that stream on
};

}  // namespace leanlstm
