#include "graph/stream.h"

namespace leanlstm {

constexpr Index kMostZeros = 1 << 24;  // a file need only name a size for a stream to fill that much memory

Buffer<char> OwnedArray::resize(const Index* sizes, Index axes, Element element) {
  Given wanted{nullptr, axes, {}};
  std::copy_n(sizes, axes, wanted.shape);
  Buffer<char> other;
  if (const Index bytes = wanted.size() * bytes_of(element) + 1; bytes > buffer.capacity()) {
    other.reserve(bytes);
    std::swap(other, buffer);
  }
  wanted.data = buffer.data();
  static_cast<Given&>(*this) = wanted;
  return other;
}

void OwnedArray::assign(const Given& other, Element element) {
  resize(other.shape, other.rank, element);
  if (other.data) std::memcpy(buffer.data(), other.data, size() * bytes_of(element));
}

void run_into(const Model& model, const Plan& plan, const Given* inputs, std::vector<OwnedArray>& results,
              Workspace& workspace) {
  const std::vector<Port>& ports = model.graph().outputs;
  if (results.size() < ports.size()) results.resize(ports.size());
  std::vector<Buffer<char>> outgrown;
  void* outputs[kMostPorts];
  for (std::size_t at = 0; at < ports.size(); ++at) {
    const Shape& shape = plan.outputs[at].shape;
    Buffer<char> old = results[at].resize(shape.data(), shape.size(), ports[at].element);
    if (old.data()) outgrown.push_back(std::move(old));
    outputs[at] = results[at].buffer.data();
  }
  model.run(plan, inputs, outputs, workspace);
}

Stream::Stream(const Model& model, const std::vector<Index>& fed_by)
    : model_(model), fed_by_(fed_by), state_(fed_by.size()) {
  reset();
}

Stream::Stream(const Stream& other) : Stream(other.model_, other.fed_by_) {
  for (std::size_t at = 0; at < state_.size(); ++at) {
    if (other.state_[at].data) state_[at].assign(other.state_[at], model_.graph().inputs[at].element);
  }
}

void Stream::reset() {
  for (std::size_t at = 0; at < state_.size(); ++at) {
    const Port& port = model_.graph().inputs[at];
    state_[at].data = nullptr;
    if (fed_by_[at] == kAbsent || !port.shape) continue;
    Index sizes[kMostAxes], count = 1;
    for (std::size_t axis = 0; axis < port.shape->size(); ++axis) {
      sizes[axis] = (*port.shape)[axis] < 0 ? 1 : (*port.shape)[axis];
      if ((count *= std::max<Index>(sizes[axis], 1)) > kMostZeros) {
        refuse("the state ", port.label, " has more than 2^24 values, which is the limit for a stream");
      }
    }
    state_[at].resize(sizes, port.shape->size(), port.element);
    std::memset(state_[at].buffer.data(), 0, state_[at].size() * bytes_of(port.element));
  }
}

const Plan& Stream::plan_for(const Given* inputs) {
  const auto make = [&](const std::vector<Whole>& answers) { return model_.plan(inputs, answers); };
  return *plans_.find(model_.graph(), inputs, make,
                      [&](const Plan& question) { return model_.ask(question, inputs, workspace_); });
}

const std::vector<OwnedArray>& Stream::run(Given* inputs) {
  const std::vector<Port>& ports = model_.graph().inputs;
  for (std::size_t at = 0; at < ports.size(); ++at) {
    if (inputs[at].rank != kAbsent) continue;
    if (!state_[at].data) refuse("the shape of the state ", ports[at].label, " is unknown; pass its first value");
    inputs[at] = state_[at];
  }
  run_into(model_, plan_for(inputs), inputs, results_, workspace_);
  for (std::size_t at = 0; at < ports.size(); ++at) {
    if (fed_by_[at] != kAbsent) state_[at].assign(results_[fed_by_[at]], ports[at].element);
  }
  return results_;
}

}  // namespace leanlstm
