#include "graph/model.h"

#include <algorithm>

namespace leanlstm {
namespace {

constexpr std::size_t kKeptPlans = 32;
constexpr Index kKeptBytes = 16 << 20;  // what one long call needed beyond this is given back

Index count_of(const Shape& shape) {
  Index count = 1;
  for (const Index size : shape) count *= size;
  return count;
}

void write_output(const char* from, Element element, Index count, void* to) {
  const Whole* whole = reinterpret_cast<const Whole*>(from);
  if (element == Element::int32) {
    std::copy_n(whole, count, static_cast<std::int32_t*>(to));
  } else if (element == Element::flag) {
    std::copy_n(whole, count, static_cast<bool*>(to));
  } else {
    std::copy_n(from, count * bytes_of(type_of(element)), static_cast<char*>(to));
  }
}

}  // namespace

Model::Model(const Graph& graph, std::vector<Runner> parts, const Kernels& kernels)
    : graph_(graph), parts_(std::move(parts)), kernels_(kernels) {
  if (Index(parts_.size()) != graph.parts) refuse("the graph has ", graph.parts, " parts");
}

std::shared_ptr<const Plan> Model::plan(const Given* inputs) const {
  static thread_local std::vector<Whole> own_key;
  std::vector<Whole>& key = own_key;
  key.clear();
  for (std::size_t at = 0; at < graph_.inputs.size(); ++at) {
    const Given& given = inputs[at];
    Index count = 1;
    key.push_back(given.rank);
    for (Index axis = 0; axis < given.rank; count *= given.shape[axis++]) key.push_back(given.shape[axis]);
    if (!graph_.inputs[at].steers) continue;
    key.resize(key.size() + count);
    read_input(given, graph_.inputs[at].element, count, key.data() + key.size() - count);
  }
  const std::lock_guard guard(lock_);
  auto found = std::find_if(kept_.begin(), kept_.end(), [&](const Kept& each) { return each.key == key; });
  if (found == kept_.end()) {
    Kept made{key, std::make_shared<Plan>(Planner::plan(graph_, parts_, kernels_, inputs))};
    if (kept_.size() == kKeptPlans) kept_.pop_back();
    found = kept_.insert(kept_.end(), std::move(made));
  }
  std::rotate(kept_.begin(), found, found + 1);
  return kept_.front().plan;
}

void Model::run(const Plan& plan, const Given* inputs, void* const* outputs) const {
  static thread_local Buffer<char> own_memory;
  Buffer<char>& memory = own_memory;
  memory.reserve(plan.bytes);
  const Frame frame{plan.places.data(), memory.data()};
  for (std::size_t at = 0; at < plan.inputs.size(); ++at) {
    const Tensor& input = plan.inputs[at];
    const Port& port = graph_.inputs[at];
    if (!port.steers) read_input(inputs[at], port.element, count_of(input.shape), frame.at<char>(input.start));
  }
  {
    const KernelMode mode;
    for (const Step& step : plan.steps) step(frame);
  }
  for (std::size_t at = 0; at < plan.outputs.size(); ++at) {
    const Tensor& output = plan.outputs[at];
    write_output(frame.at<char>(output.start), graph_.outputs[at].element, count_of(output.shape), outputs[at]);
  }
  memory.release_if_over(kKeptBytes);
}

}  // namespace leanlstm
