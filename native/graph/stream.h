// One sequence of calls of a model, with its state, its outputs and all the memory that it works in.
#pragma once

#include "graph/model.h"

namespace leanlstm {

// An array that keeps its memory when it gets smaller.
struct OwnedArray : Given {
  Buffer<char> buffer;

  OwnedArray() : Given{} {}
  // Returns the memory that it has outgrown, if any.
  Buffer<char> resize(const Index* sizes, Index axes, Element element);
  void assign(const Given& other, Element element);
};

// Makes the `results` fit the plan, and runs it. An input may be one of the earlier results.
void run_into(const Model& model, const Plan& plan, const Given* inputs, std::vector<OwnedArray>& results,
              Workspace& workspace);

// For one thread at a time. A call of shapes that it has seen neither allocates nor locks.
class Stream {
 public:
  // `fed_by` has, for each input, the output that feeds it or kAbsent. Both arguments must outlive it.
  Stream(const Model& model, const std::vector<Index>& fed_by);
  // The copy has only the state.
  Stream(const Stream& other);

  // An input of rank kAbsent is the stream's own state, and is filled in. A failure leaves the state as it was.
  const std::vector<OwnedArray>& run(Given* inputs);
  void reset();

 private:
  const Plan& plan_for(const Given* inputs);

  const Model& model_;
  const std::vector<Index>& fed_by_;
  std::vector<OwnedArray> state_, results_;  // the first by input
  PlanCache plans_;
  Workspace workspace_;
};

}  // namespace leanlstm
