#include "graph/model.h"

#include <algorithm>

#include "graph/shortcuts.h"

namespace leanlstm {
namespace {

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
  } else if (from != to) {
    std::copy_n(from, count * bytes_of(type_of(element)), static_cast<char*>(to));
  }
}

}  // namespace

Model::Model(const Graph& graph, std::vector<Runner> parts, const Kernels& kernels)
    : graph_(graph), parts_(std::move(parts)), kernels_(kernels) {
  if (Index(parts_.size()) != graph.parts) refuse("the graph has ", graph.parts, " parts");
  body_ = with_shortcuts(graph, parts_);
}

std::shared_ptr<const Plan> Model::plan(const Given* inputs) const {
  const std::lock_guard guard(lock_);
  const auto make = [&](const std::vector<Whole>& answers) { return new_plan(inputs, answers); };
  return plans_.find(graph_, inputs, make,
                     [&](const Plan& question) { return ask(question, inputs, Workspace::of_this_thread()); });
}

std::shared_ptr<const Plan> Model::plan(const Given* inputs, const std::vector<Whole>& answers) const {
  const std::lock_guard guard(lock_);
  return plans_.find_next(graph_, inputs, answers, [&](const auto&) { return new_plan(inputs, answers); });
}

std::shared_ptr<const Plan> Model::new_plan(const Given* inputs, const std::vector<Whole>& answers) const {
  return std::make_shared<Plan>(Planner::plan(graph_, body_, parts_, kernels_, inputs, answers));
}

const Whole* Model::ask(const Plan& question, const Given* inputs, Workspace& workspace) const {
  return take_steps(question, inputs, nullptr, workspace, 1).at<Whole>(question.outputs[0].start);
}

void Model::run(const Plan& plan, const Given* inputs, void* const* outputs) const {
  Workspace::lend([&](Workspace& workspace) { run(plan, inputs, outputs, workspace); });
}

Frame Model::take_steps(const Plan& plan, const Given* inputs, void* const* outputs, Workspace& workspace,
                        Index streams) const {
  workspace.values.reserve(plan.bytes * streams + 1);
  const Frame frame{plan.places.data(), &workspace, outputs, streams, 0, streams};
  for (Index stream = 0; stream < streams; ++stream) {
    for (std::size_t at = 0; at < plan.inputs.size(); ++at, ++inputs) {
      const Port& port = graph_.inputs[at];
      if (port.decides || !plan.is_question) {
        read_input(*inputs, port.element, inputs->size(), frame.only(stream).at<char>(plan.inputs[at].start));
      }
    }
  }
  const KernelMode mode;
  for (const Step& step : plan.steps) step(frame);
  return frame;
}

void Model::run(const Plan& plan, const Given* inputs, void* const* outputs, Workspace& workspace,
                Index streams) const {
  const Frame frame = take_steps(plan, inputs, outputs, workspace, streams);
  for (std::size_t at = 0; at < plan.outputs.size(); ++at) {
    const Tensor& output = plan.outputs[at];
    const Element element = graph_.outputs[at].element;
    for (Index stream = 0, count = count_of(output.shape); stream < streams; ++stream) {
      char* to = static_cast<char*>(outputs[at]) + stream * count * bytes_of(element);
      write_output(frame.only(stream).at<char>(output.start), element, count, to);
    }
  }
}

}  // namespace leanlstm
