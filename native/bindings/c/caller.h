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
    data_.resize(ports.size());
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
      array.data = data_[at] = buffers_[at].data();
    }
    fill(data());
    return arrays_;
  }

  const std::vector<Given>& arrays() const { return arrays_; }
  void* const* data() const { return data_.data(); }

 private:
  std::vector<Given> arrays_;
  std::vector<Buffer<char>> buffers_;
  std::vector<void*> data_;
};

// Makes the calls of one stream. One of shapes that it has seen or was told of neither allocates nor locks.
class Caller {
 public:
  const std::vector<Given>& run(Stream& stream, const Given* inputs) {
    const Model& model = stream.model();
    if (is_repeat(stream, inputs)) {
      model.run(*repeat_.plan, repeat_.inputs.data(), results_.data(), workspace_);
      for (const auto& [from, to, bytes] : repeat_.carried) std::memcpy(to, from, bytes);
      return results_.arrays();
    }
    Stream* const streams[] = {&stream};
    const Plan& plan =
        call_.plan(stream, streams, 1, inputs, false, [&](const Given* all) { return find(model, all); });
    repeat_.inputs.assign(inputs, inputs + stream.fed_by().size());
    stream.fill(repeat_.inputs.data());
    results_.filled(model.graph().outputs, plan, kAbsent, [&](void* const* to) { call_.run(to, workspace_); });
    prepare_repeat(stream, plan);
    return results_.arrays();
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
    repeat_.plan = nullptr;  // it was of a copy
  }

 private:
  // A call like the last one, as most are, needs no plan found and nothing laid out.
  struct Repeat {
    struct Carried {
      const void* from;
      void* to;
      Index bytes;
    };

    const Plan* plan = nullptr;
    const Stream* stream;
    Index revision;
    std::vector<Given> inputs;
    std::vector<Carried> carried;
  };

  // If so, it has taken the data of `inputs`.
  bool is_repeat(const Stream& stream, const Given* inputs) {
    if (!repeat_.plan || repeat_.stream != &stream || repeat_.revision != stream.revision()) return false;
    const Index* fed_by = stream.fed_by().data();
    for (Given& last : repeat_.inputs) {
      const Given& given = *inputs++;
      if (*fed_by++ != kAbsent) {
        if (given.rank != kAbsent) return false;
      } else {
        if (!has_shape_of(given, last)) return false;
        last.data = given.data;
      }
    }
    return true;
  }

  // Unless values decide the plan, or the call has changed the shape of the state.
  void prepare_repeat(const Stream& stream, const Plan& plan) {
    const std::vector<Port>& ports = stream.model().graph().inputs;
    repeat_.carried.clear(), repeat_.carried.reserve(ports.size());
    for (std::size_t at = 0; at < ports.size(); ++at) {
      const Index output = stream.fed_by()[at];
      if (ports[at].decides || (output != kAbsent && !has_shape_of(repeat_.inputs[at], results_.arrays()[output])))
        return;
      if (output != kAbsent) repeat_.inputs[at].rank = kAbsent;
    }
    stream.fill(repeat_.inputs.data());
    for (std::size_t at = 0; at < ports.size(); ++at) {
      const Given& state = repeat_.inputs[at];
      if (stream.fed_by()[at] == kAbsent || !state.size()) continue;
      const Index bytes = state.size() * bytes_of(ports[at].element);
      repeat_.carried.push_back({results_.data()[stream.fed_by()[at]], const_cast<void*>(state.data), bytes});
    }
    repeat_.plan = &plan, repeat_.stream = &stream, repeat_.revision = stream.revision();
  }

  std::shared_ptr<const Plan> find(const Model& model, const Given* inputs) {
    const auto make = [&](const std::vector<Whole>& answers) { return model.plan(inputs, answers); };
    const auto ask = [&](const Plan& question) { return model.ask(question, inputs, workspace_); };
    repeat_.plan = nullptr;  // which the cache may drop
    return plans_.find(model.graph(), inputs, make, ask);
  }

  Repeat repeat_;
  StreamCall call_;
  PlanCache plans_;
  Results results_;
  Workspace workspace_;
};

}  // namespace leanlstm
