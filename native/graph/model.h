// A graph with its packed parts, ready to run.
#pragma once

#include <mutex>

#include "graph/planner.h"

namespace leanlstm {

// Any number of threads may share one. The graph and the parts must outlive it.
class Model {
 public:
  // Throws std::invalid_argument if the parts are not the graph's.
  Model(const Graph& graph, std::vector<Runner> parts, const Kernels& kernels);

  const Graph& graph() const { return graph_; }

  // There is one of `inputs` for each of the graph's. Throws std::invalid_argument if their shapes do not fit.
  // The plans of recent shapes are kept, so a repeated call allocates nothing.
  std::shared_ptr<const Plan> plan(const Given* inputs) const;

  // `outputs` have the plan's shapes and the graph's types. Throws std::invalid_argument for a value that is out of
  // range, such as an id, and then writes none of them.
  void run(const Plan& plan, const Given* inputs, void* const* outputs) const;

 private:
  struct Kept {
    std::vector<Whole> key;
    std::shared_ptr<const Plan> plan;
  };

  const Graph& graph_;
  const std::vector<Runner> parts_;
  const Kernels& kernels_;
  mutable std::mutex lock_;
  mutable std::vector<Kept> kept_;  // the most recently used first
};

}  // namespace leanlstm
