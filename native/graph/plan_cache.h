// The plans of recent shapes of call.
#pragma once

#include <algorithm>

#include "graph/planner.h"

namespace leanlstm {

// For one thread at a time.
class PlanCache {
 public:
  // Calls `make` only for a call unlike those kept, and otherwise allocates nothing.
  template <class Make>
  const std::shared_ptr<const Plan>& find(const Graph& graph, const Given* inputs, const Make& make) {
    note(graph, inputs);
    auto found = std::find_if(kept_.begin(), kept_.end(), [&](const Kept& each) { return each.key == key_; });
    if (found == kept_.end()) {
      Kept made{key_, make()};
      if (kept_.size() == kKeptPlans) kept_.pop_back();
      found = kept_.insert(kept_.end(), std::move(made));
    }
    std::rotate(kept_.begin(), found, found + 1);
    return kept_.front().plan;
  }

 private:
  static constexpr std::size_t kKeptPlans = 32;

  struct Kept {
    std::vector<Whole> key;
    std::shared_ptr<const Plan> plan;
  };

  void note(const Graph& graph, const Given* inputs) {
    key_.clear();
    for (std::size_t at = 0; at < graph.inputs.size(); ++at) {
      const Given& given = inputs[at];
      key_.push_back(given.rank);
      key_.insert(key_.end(), given.shape, given.shape + given.rank);
      if (!graph.inputs[at].steers) continue;
      const Index count = given.size();
      key_.resize(key_.size() + count);
      read_input(given, graph.inputs[at].element, count, key_.data() + key_.size() - count);
    }
  }

  std::vector<Whole> key_;
  std::vector<Kept> kept_;  // the most recently used first
};

}  // namespace leanlstm
