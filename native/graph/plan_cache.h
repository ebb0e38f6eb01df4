// The plans of recent shapes of call.
#pragma once

#include <algorithm>
#include <map>

#include "graph/planner.h"

namespace leanlstm {

// For one thread at a time.
class PlanCache {
 public:
  PlanCache() = default;
  PlanCache(const PlanCache&) = delete;

  // The plan of a call, after any questions, which `ask` runs and gives the output of. `make` gets the answers so far.
  // It is called only for a call unlike those kept, and otherwise nothing is allocated.
  template <class Make, class Ask>
  const std::shared_ptr<const Plan>& find(const Graph& graph, const Given* inputs, const Make& make, const Ask& ask) {
    note_shapes(graph, inputs);
    for (answers_.clear();;) {
      const std::shared_ptr<const Plan>& plan = find_one(make);
      if (!plan->is_question) return plan;
      const Whole* answer = ask(*plan);
      answers_.insert(answers_.end(), answer, answer + plan->outputs[0].size());
    }
  }

  // The one plan that follows those answers, which may be a question.
  template <class Make>
  const std::shared_ptr<const Plan>& find_next(const Graph& graph, const Given* inputs,
                                               const std::vector<Whole>& answers, const Make& make) {
    note_shapes(graph, inputs);
    answers_ = answers;
    return find_one(make);
  }

  // Keeps for good those that it has now.
  void pin() {
    for (Kept& each : kept_) pinned_.emplace(std::pair(std::move(each.shapes), std::move(each.answers)), each.plan);
    kept_.clear();
  }

 private:
  static constexpr Index kKeptPlans = 32, kKeptWithQuestions = 8 * kKeptPlans;

  struct Kept {
    std::vector<Whole> shapes, answers;
    std::shared_ptr<const Plan> plan;
  };

  void note_shapes(const Graph& graph, const Given* inputs) {
    shapes_.clear();
    for (const Given* given = inputs; given != inputs + graph.inputs.size(); ++given) {
      shapes_.push_back(given->rank);
      for (Index axis = 0; axis < given->rank; ++axis) shapes_.push_back(given->shape[axis]);
    }
  }

  template <class Make>
  const std::shared_ptr<const Plan>& find_one(const Make& make) {
    const auto is_it = [&](const Kept& each) { return each.shapes == shapes_ && each.answers == answers_; };
    if (const auto found = pinned_.find(key_); found != pinned_.end()) return found->second;
    if (const auto found = std::find_if(kept_.begin(), kept_.end(), is_it); found != kept_.end()) {
      std::rotate(kept_.begin(), found, found + 1);
    } else {
      kept_.insert(kept_.begin(), {shapes_, answers_, make(answers_)});
      const auto is_final = [](const Kept& each) { return !each.plan->is_question; };
      while (Index(kept_.size()) > kKeptWithQuestions ||
             std::count_if(kept_.begin(), kept_.end(), is_final) > kKeptPlans)
        kept_.pop_back();
    }
    return kept_.front().plan;
  }

  std::pair<std::vector<Whole>, std::vector<Whole>> key_;
  std::vector<Whole>&shapes_ = key_.first, &answers_ = key_.second;
  std::map<decltype(key_), std::shared_ptr<const Plan>> pinned_;
  std::vector<Kept> kept_;  // the most recently used first
};

}  // namespace leanlstm
