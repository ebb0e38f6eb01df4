#include "graph/stream.h"

namespace leanlstm {
namespace {

constexpr Index kMostZeros = 1 << 24;  // a file need only name a size for a stream to fill that much memory
// So many streams run together, or as many as stay in cache with all their values.
constexpr Index kMostTogether = 48, kTogetherBytes = 384 << 10;

Index words_of(const Given& given, Element element) {
  return given.rank == kAbsent ? 0 : ceil_div(given.size() * bytes_of(element), sizeof(Whole));
}

// An open size is taken for the batch, of one row.
Given zeros_for(const Port& port) {
  Given zeros{nullptr, port.shape ? Index(port.shape->size()) : kAbsent, {}};
  for (Index axis = 0, count = 1; axis < zeros.rank; ++axis) {
    zeros.shape[axis] = (*port.shape)[axis] < 0 ? 1 : (*port.shape)[axis];
    if ((count *= std::max<Index>(zeros.shape[axis], 1)) > kMostZeros) {
      refuse("the state ", port.label, " has more than 2^24 values, which is the limit for a stream");
    }
  }
  return zeros;
}

// Makes `input` the first stream's, and returns the bytes from there to the next's.
Index first_row(Given& input, const Port& port, Index count) {
  if (input.rank == kAbsent || (port.shape ? input.rank == Index(port.shape->size()) : input.rank == 0)) return 0;
  if (input.rank == 0 || input.shape[0] != count) {
    refuse(port.label, " must have a first axis with a row for each of the ", count, " streams, and has the shape ",
           Shape(input.shape, input.shape + input.rank));
  }
  std::copy(input.shape + 1, input.shape + input.rank, input.shape);
  --input.rank;
  return input.size() * bytes_of(port.element);
}

}  // namespace

Stream::Stream(const Model& model, const std::vector<Index>& fed_by) : model_(&model), fed_by_(&fed_by) { reset(); }

void Stream::fill(Given* inputs) const {
  const Whole *size = shapes_.data(), *values = values_.data();
  for (std::size_t at = 0; at < fed_by().size(); ++at) {
    if (fed_by()[at] == kAbsent) continue;
    Given spare, &own = inputs[at].rank == kAbsent ? inputs[at] : spare;
    own.data = values, own.rank = *size++;
    for (Index axis = 0; axis < own.rank; ++axis) own.shape[axis] = *size++;
    values += words_of(own, model().graph().inputs[at].element);
  }
}

void Stream::keep(const Given* inputs) {
  const std::vector<Port>& ports = model().graph().inputs;
  std::size_t sizes = 0, words = 0;
  for (std::size_t at = 0; at < ports.size(); ++at) {
    if (fed_by()[at] == kAbsent) continue;
    sizes += 1 + std::max<Index>(inputs[at].rank, 0), words += words_of(inputs[at], ports[at].element);
  }
  shapes_.reserve(sizes), values_.reserve(words);
  shapes_.resize(sizes), values_.resize(words), ++revision_;
  Whole *size = shapes_.data(), *values = values_.data();
  for (std::size_t at = 0; at < ports.size(); ++at) {
    if (fed_by()[at] == kAbsent) continue;
    const Given& given = inputs[at];
    const Index count = words_of(given, ports[at].element);
    *size++ = given.rank;
    for (Index axis = 0; axis < given.rank; ++axis) *size++ = given.shape[axis];
    if (count && given.data) std::memcpy(values, given.data, given.size() * bytes_of(ports[at].element));
    if (!given.data) std::fill_n(values, count, 0);
    values += count;
  }
}

void Stream::start(const Given* inputs) {
  const std::vector<Port>& ports = model().graph().inputs;
  Given first[kMostPorts];
  for (std::size_t at = 0; at < ports.size(); ++at) {
    if (fed_by()[at] == kAbsent) continue;
    const bool is_given = inputs && inputs[at].rank != kAbsent;
    if (is_given) require_shape_of(ports[at], inputs[at]);
    first[at] = is_given ? inputs[at] : zeros_for(ports[at]);
  }
  keep(first);
}

void Stream::reset() { start(nullptr); }

const Plan& StreamCall::plan(const Stream& any, Stream* const* streams, Index count, const Given* inputs, bool has_axis,
                             const FindPlan& find) {
  const std::vector<Port>& ports = any.model().graph().inputs;
  const Index width = ports.size();
  streams_ = streams, count_ = count;
  plans_.clear();
  inputs_.resize(std::max<Index>(count, 1) * width);
  bool are_alike = true;  // in all that decides their plans
  for (Index at = 0; at < width; ++at) {
    Given input = inputs[at];
    const Index stride = has_axis ? first_row(input, ports[at], count) : 0;
    if (!count && stride && ports[at].decides) refuse("without any stream, the shapes of its outputs are unknown");
    are_alike &= !ports[at].decides || (!stride && input.rank != kAbsent);
    for (Index stream = 0; stream < std::max<Index>(count, 1); ++stream) {
      inputs_[stream * width + at] = input;
      if (stride) inputs_[stream * width + at].data = static_cast<const char*>(input.data) + stream * stride;
    }
  }
  for (Index stream = 0; stream < std::max<Index>(count, 1); ++stream) {
    Given* own = inputs_.data() + stream * width;
    (count ? *streams[stream] : any).fill(own);
    for (Index at = 0; at < width; ++at) {
      if (own[at].rank == kAbsent)
        refuse("the shape of the state ", ports[at].label, " is unknown; give its first value");
    }
    if (stream && are_alike && std::equal(own, own + width, own - width, has_shape_of)) continue;
    auto found = find(own);
    if (stream && found == plans_.back().second) continue;
    const auto has_same_shape = [](const Tensor& a, const Tensor& b) { return a.shape == b.shape; };
    const Tensors& first = stream ? plans_[0].second->outputs : found->outputs;
    if (stream && !std::equal(first.begin(), first.end(), found->outputs.begin(), has_same_shape)) {
      refuse("the streams 0 and ", stream, " give outputs or states of different shapes, and so cannot share a call");
    }
    plans_.emplace_back(stream, std::move(found));
  }
  return *plans_[0].second;
}

void StreamCall::run(void* const* outputs, Workspace& workspace) {
  if (!count_) return;
  const Model& model = streams_[0]->model();
  const std::vector<Port>& ports = model.graph().outputs;
  const std::vector<Index>& fed_by = streams_[0]->fed_by();
  const Tensors& shapes = plans_[0].second->outputs;
  const auto row = [&](Index output, Index stream) {
    const Index bytes = stream ? shapes[output].size() * bytes_of(ports[output].element) : 0;
    return static_cast<char*>(outputs[output]) + stream * bytes;
  };
  for (auto each = plans_.begin(); each != plans_.end(); ++each) {
    const auto& [start, plan] = *each;
    const Index end = each + 1 == plans_.end() ? count_ : each[1].first;
    const Index most = count_ == 1 ? 1 : std::clamp<Index>(kTogetherBytes / (plan->bytes + 1), 1, kMostTogether);
    for (Index first = start, count; first < end; first += count) {
      count = most == 1 ? 1 : ceil_div(end - first, ceil_div(end - first, most));
      void* own[kMostPorts];
      for (std::size_t at = 0; at < ports.size(); ++at) own[at] = row(at, first);
      model.run(*plan, inputs_.data() + first * fed_by.size(), own, workspace, count);
    }
  }
  for (Index stream = 0; stream < count_; ++stream) {
    for (std::size_t at = 0; at < fed_by.size(); ++at) {
      if (fed_by[at] == kAbsent) continue;
      const Shape& shape = shapes[fed_by[at]].shape;
      inputs_[at].data = row(fed_by[at], stream), inputs_[at].rank = shape.size();
      for (std::size_t axis = 0; axis < shape.size(); ++axis) inputs_[at].shape[axis] = shape[axis];
    }
    streams_[stream]->keep(inputs_.data());
  }
}

}  // namespace leanlstm
