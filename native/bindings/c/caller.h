// What the C interface keeps between calls: the outputs that it lends, and the memory that a call works in.
#pragma once

#include <utility>

#include "graph/stream.h"

namespace leanlstm {

// Arrays that keep their memory when they get smaller. An input of a call may be one of the earlier call's results.
class Results {
 public:
  // Fits them to the plan, with a first axis of `rows` unless that is kAbsent, and calls `fill` with their data.
  template <class Fill>
  const std::vector<Given>& filled(const std::vector<Port>& ports, const Plan& plan, Index rows, const Fill& fill) {
    arrays_.resize(ports.size());
    if (buffers_.size() < ports.size()) buffers_.resize(ports.size());
    std::vector<Buffer<char>> outgrown;
    void* data[kMostPorts];
    for (std::size_t at = 0; at < ports.size(); ++at) {
      Given& array = arrays_[at];
      array.rank = 0;
      if (rows != kAbsent) array.shape[array.rank++] = rows;
      if (array.rank + plan.outputs[at].rank() > kMostAxes) refuse(ports[at].label, " would have more than 8 axes");
      for (const Index size : plan.outputs[at].shape) array.shape[array.rank++] = size;
      if (const Index bytes = array.size() * bytes_of(ports[at].element) + 1; bytes > buffers_[at].capacity()) {
        Buffer<char> larger;
        larger.reserve(bytes);
        outgrown.push_back(std::exchange(buffers_[at], std::move(larger)));
      }
      array.data = data[at] = buffers_[at].data();
    }
    fill(data);
    return arrays_;
  }

 private:
  std::vector<Given> arrays_;
  std::vector<Buffer<char>> buffers_;
};

// Makes the calls of one stream. One of shapes that it has seen or was told of neither allocates nor locks.
class Caller {
 public:
  const std::vector<Given>& run(Stream& stream, const Given* inputs) {
    const Model& model = stream.model();
    Stream* const streams[] = {&stream};
    const Plan& plan =
        call_.plan(stream, streams, 1, inputs, false, [&](const Given* all) { return find(model, all); });
    return results_.filled(model.graph().outputs, plan, kAbsent, [&](void* const* to) { call_.run(to, workspace_); });
  }

  // Lays out every length up to that of `largest`, and runs enough of them for all memory to be there.
  void reserve(const Stream& stream, const Given* largest) {
    constexpr Index kLongest = 1 << 16, kAllRunUpTo = 128;
    const std::vector<Port>& ports = stream.model().graph().inputs;
    std::vector<Given> inputs(largest, largest + ports.size());
    std::vector<Index*> open;
    for (std::size_t at = 0; at < ports.size(); ++at) {
      if (inputs[at].rank != kAbsent) require_shape_of(ports[at], inputs[at]);
      for (Index axis = 0; stream.fed_by()[at] == kAbsent && axis < inputs[at].rank; ++axis) {
        if (!ports[at].shape || (*ports[at].shape)[axis] < 0) open.push_back(inputs[at].shape + axis);
      }
    }
    Index longest = 0;
    for (const Index* size : open) longest = std::max(longest, *size);
    if (longest > kLongest) refuse("a block of ", longest, " steps is longer than the limit of ", kLongest);
    open.erase(std::remove_if(open.begin(), open.end(), [&](Index* size) { return *size < longest; }), open.end());
    Stream trial = stream;
    run(trial, largest);  // which may give the state its shapes
    for (Index length = longest, next_run = longest; length >= 0; --length) {
      for (Index* size : open) *size = length;
      for (Stream each : {stream, trial}) try {
          std::vector<Given> all = inputs;
          each.fill(all.data());
          workspace_.values.reserve(find(stream.model(), all.data())->bytes + 1);
          plans_.pin();
          if (length <= next_run) run(each, inputs.data());
        } catch (const std::invalid_argument&) {  // a model need not take every length
        }
      if (length <= next_run && length > kAllRunUpTo) next_run = length - length / 32;
    }
  }

 private:
  std::shared_ptr<const Plan> find(const Model& model, const Given* inputs) {
    const auto make = [&](const std::vector<Whole>& answers) { return model.plan(inputs, answers); };
    const auto ask = [&](const Plan& question) { return model.ask(question, inputs, workspace_); };
    return plans_.find(model.graph(), inputs, make, ask);
  }

  StreamCall call_;
  PlanCache plans_;
  Results results_;
  Workspace workspace_;
};

}  // namespace leanlstm
