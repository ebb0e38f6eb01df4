// A graph with its packed parts, ready to run.
#pragma once

#include <mutex>

#include "graph/plan_cache.h"

namespace leanlstm {

// Any number of threads may share one. The graph and the parts must outlive it.
class Model {
 public:
  // Throws std::invalid_argument if the parts are not the graph's.
  Model(const Graph& graph, std::vector<Runner> parts, const Kernels& kernels);

  const Graph& graph() const { return graph_; }
  const Kernels& kernels() const { return kernels_; }

  // There is one of `inputs` for each of the graph's. Throws std::invalid_argument if their shapes do not fit.
  // The plans of recent shapes are kept, so a repeated call allocates nothing.
  std::shared_ptr<const Plan> plan(const Given* inputs) const;

  // The two halves of that, for a caller with a PlanCache of its own. An answer lies in the workspace.
  std::shared_ptr<const Plan> plan(const Given* inputs, const std::vector<Whole>& answers) const;
  const Whole* ask(const Plan& question, const Given* inputs, Workspace& workspace) const;

  // `outputs` have the plan's shapes and the graph's types, and are aligned to those. Throws std::invalid_argument for
  // a value that is out of range, such as an id, and may then have written some of them.
  void run(const Plan& plan, const Given* inputs, void* const* outputs) const;
  // For several streams, all inputs of each follow those of the one before, and each output has a row for each.
  void run(const Plan& plan, const Given* inputs, void* const* outputs, Workspace& workspace, Index streams = 1) const;

 private:
  std::shared_ptr<const Plan> new_plan(const Given* inputs, const std::vector<Whole>& answers) const;
  Frame take_steps(const Plan& plan, const Given* inputs, void* const* outputs, Workspace& workspace,
                   Index streams) const;

  const Graph& graph_;
  const std::vector<Runner> parts_;
  const Kernels& kernels_;
  Block body_;  // with its shortcuts
  mutable std::mutex lock_;
  mutable PlanCache plans_;
};

}  // namespace leanlstm
