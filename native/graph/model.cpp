#include "graph/model.h"

#include <algorithm>

#include "graph/shortcuts.h"

namespace leanlstm {
namespace {

template <class From>
void widen(const char* from, Index count, Whole* to) {
  for (Index at = 0; at < count; ++at) {
    From value;
    std::memcpy(&value, from + at * sizeof value, sizeof value);
    to[at] = sizeof value == 1 ? value != 0 : value;
  }
}

void read_input(const Given& given, Element element, Index count, void* to) {
  const char* from = static_cast<const char*>(given.data);
  if (element == Element::int32) return widen<std::int32_t>(from, count, static_cast<Whole*>(to));
  if (element == Element::flag) return widen<std::uint8_t>(from, count, static_cast<Whole*>(to));
  std::copy_n(from, count * bytes_of(type_of(element)), static_cast<char*>(to));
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
  for (Index stream = 0; stream < streams; ++stream, inputs += graph_.inputs.size()) {
    for (const auto& [port, element, count, address] : plan.reads) {
      read_input(inputs[port], element, count, frame.only(stream).at<char>(address));
    }
  }
  const KernelMode mode;
  for (const Step& step : plan.steps) step(frame);
  return frame;
}

void Model::run(const Plan& plan, const Given* inputs, void* const* outputs, Workspace& workspace,
                Index streams) const {
  const Frame frame = take_steps(plan, inputs, outputs, workspace, streams);
  for (const auto& [port, element, count, address] : plan.writes) {
    for (Index stream = 0; stream < streams; ++stream) {
      char* to = static_cast<char*>(outputs[port]) + stream * count * bytes_of(element);
      write_output(frame.only(stream).at<char>(address), element, count, to);
    }
  }
}

}  // namespace leanlstm
