#include "graph/planner.h"

#include <algorithm>
#include <numeric>

#include "graph/copying.h"
#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr Index kMostCallBytes = Index(16) << 30;
// A plan keeps all that is as small as a shape. Of larger values, such as masks, those beyond a budget are computed by
// each call.
constexpr Index kAlwaysKeptBytes = 256, kKeptBytes = 2 << 20;
constexpr Index kMostListed = 1 << 16;  // sizes, axes and the like that one operator is given

// The strides with which `tensor` has that shape, if there are any.
std::optional<Shape> strides_as(const Tensor& tensor, const Shape& shape) {
  Shape strides(shape.size());
  Index axis = tensor.rank(), left = 1, stride = 1;  // what is left of a run of axes that join
  for (Index at = Index(shape.size()) - 1; at >= 0; --at) {
    while (left % shape[at]) {
      if (tensor.shape[--axis] == 1) continue;
      if (left == 1) stride = tensor.strides[axis];
      if (tensor.strides[axis] != stride * left) return std::nullopt;
      left *= tensor.shape[axis];
    }
    strides[at] = stride;
    stride *= shape[at];
    left /= shape[at];
  }
  return strides;
}

Index most_threads(const std::vector<Runner>& parts) {
  Index most = 1;
  for (const Runner& part : parts) most = std::max(most, std::visit([](auto* each) { return each->threads; }, part));
  return most;
}

}  // namespace

void require_shape_of(const Port& port, const Given& given) {
  const auto fits = [](Index wanted, Index size) { return wanted < 0 || wanted == size; };
  const Index *first = given.shape, *end = first + given.rank;
  if (port.shape && !std::equal(port.shape->begin(), port.shape->end(), first, end, fits)) {
    refuse(port.label, " must have shape ", *port.shape, ", where -1 is any size, and not ", Shape(first, end));
  }
}

Planner::Planner(const Graph& graph, const std::vector<Runner>& parts, const Kernels& kernels,
                 const std::vector<Whole>& answers)
    : kernels(kernels),
      threads(most_threads(parts)),
      parts_(parts),
      answers_(answers),
      values_(graph.values),
      reads_(graph.values) {
  count_reads(graph.body);
  for (const Constant& each : graph.constants)
    values_[each.value] = add_buffer(each.type, each.shape, each.data.data());
}

Plan Planner::plan(const Graph& graph, const Block& body, const std::vector<Runner>& parts, const Kernels& kernels,
                   const Given* inputs, const std::vector<Whole>& answers) {
  const KernelMode mode;
  Planner planner(graph, parts, kernels, answers);
  for (const Node& node : body.nodes) {
    if (node.op->has_part || node.op->branches()) planner.last_layer_ = &node;
    if (node.op->name == std::string_view("reshape")) planner.last_layer_ = nullptr;  // which may want any order
  }
  for (std::size_t at = 0; at < graph.inputs.size(); ++at) {
    const Port& port = graph.inputs[at];
    const Shape shape(inputs[at].shape, inputs[at].shape + inputs[at].rank);
    require_shape_of(port, inputs[at]);
    const Tensor input = planner.make(type_of(port.element), shape);
    planner.plan_.reads.push_back({Index(at), port.element, input.size(), input.start});
    planner.define(at, input);
  }
  Tensors results;
  try {
    results = planner.follow(body);
  } catch (const Question& question) {
    planner.ask(question.asked);
    std::vector<Transfer>& reads = planner.plan_.reads;
    const auto is_unused = [&](const Transfer& each) { return !graph.inputs[each.port].decides; };
    reads.erase(std::remove_if(reads.begin(), reads.end(), is_unused), reads.end());
  }
  planner.folding_ = false;
  ++planner.time_;
  for (const Tensor& result : results) {
    const Port& port = graph.outputs[planner.plan_.outputs.size()];
    if (result.type != type_of(port.element)) refuse("the output ", port.label, " is not of its declared type");
    planner.lives_[result.start.buffer].last = planner.time_;
    planner.place_output(planner.dense(result), port);
  }
  planner.lay_out();
  return std::move(planner.plan_);
}

void Planner::ask(const Tensor& asked) {
  folding_ = false;
  plan_.is_question = true;
  plan_.steps = deciding_steps_;
  plan_.outputs = {dense(asked)};
}

Tensor Planner::answer(const Tensor& asked) {
  if (!loops_.empty() && lives_[asked.start.buffer].first >= loops_[0]) {
    refuse("a shape or a branch depends on values that change from step to step of a loop");
  }
  if (asked.size() > kMostListed) refuse("it needs a few numbers where it has the shape ", asked.shape);
  if (answered_ + asked.size() > Index(answers_.size())) throw Question{asked};
  const auto first = answers_.begin() + answered_;
  answered_ += asked.size();
  return known(asked.shape, {first, first + asked.size()});
}

// An output that is a whole buffer of floats is computed where the caller wants it. Inputs keep their own buffers, as
// the caller's may overlap the outputs.
void Planner::place_output(const Tensor& result, const Port& port) {
  Place& place = plan_.places[result.start.buffer];
  const Life& life = lives_[result.start.buffer];
  const bool is_whole = life.values == result.size() && life.values > 0, is_input = life.first == 0;
  if (port.element == Element::float32 && is_whole && !is_input && !place.fixed && place.output == kAbsent) {
    place.output = plan_.outputs.size();
  } else {
    plan_.writes.push_back({Index(plan_.outputs.size()), port.element, result.size(), result.start});
  }
  plan_.outputs.push_back(result);
}

void Planner::count_reads(const Block& block) {
  for (const Node& node : block.nodes) {
    for (const Index value : node.inputs) {
      if (value != kAbsent) ++reads_[value];
    }
    for (const Block& branch : node.branches) count_reads(branch);
  }
  for (const Index value : block.results) ++reads_[value];
}

void Planner::define(Index value, Tensor tensor) {
  lives_[tensor.start.buffer].reads += reads_[value];
  values_[value] = std::move(tensor);
}

Tensors Planner::follow(const Block& block) {
  for (const Node& node : block.nodes) {
    Tensors outputs;
    try {
      outputs = apply(node);
    } catch (const std::invalid_argument& error) {
      if (node.op->branches() || node.op->name == std::string_view("require")) throw;  // they say it all
      refuse("at the node ", node.label, ", ", error.what());
    }
    for (std::size_t at = 0; at < outputs.size(); ++at) define(node.outputs[at], std::move(outputs[at]));
    for (const Index value : node.inputs) {
      if (value != kAbsent) --lives_[values_[value].start.buffer].reads;
    }
  }
  Tensors results;
  for (const Index value : block.results) results.push_back(values_[value]);
  return results;
}

Tensors Planner::follow(const Block& body, const Tensors& arguments) {
  const Node* loop = node_;
  for (std::size_t at = 0; at < arguments.size(); ++at) define(body.arguments[at], arguments[at]);
  const Tensors results = follow(body);
  node_ = loop, folding_ = false, ++time_;
  for (const Tensor& result : results) lives_[result.start.buffer].last = time_;
  return results;
}

std::vector<Step> Planner::repeated(const std::function<void()>& plan) {
  const Index start = loops_.emplace_back(time_), first = plan_.steps.size();
  fusing_ = false;
  plan();
  loops_.pop_back();
  for (Life& life : lives_) {
    if (life.first == time_) life.first = start;
    if (life.first <= start && life.last >= start) life.last = time_;
  }
  std::vector<Step> steps(plan_.steps.begin() + first, plan_.steps.end());
  plan_.steps.erase(plan_.steps.begin() + first, plan_.steps.end());
  return steps;
}

Tensors Planner::apply(const Node& node) {
  node_ = &node;
  folding_ = !node.op->loops();
  ++time_;
  Tensors inputs;
  for (const Index value : node.inputs) {
    Tensor& input = inputs.emplace_back(value == kAbsent ? Tensor{} : values_[value]);
    if (!input.is_given()) continue;
    const bool has_ids = node.by_ids && inputs.size() == 1;
    if (!has_ids && !node.op->accepts(inputs.size() - 1, input.type))
      refuse("input ", Index(inputs.size()), " has the wrong type");
    lives_[input.start.buffer].last = time_;
    if (node.op->must_know(inputs.size() - 1) && !is_known(input)) input = values_[value] = answer(input);
    folding_ &= is_known(input);
  }
  if (node.op->branches()) return follow(node.branches[value_of(inputs[0]) ? 0 : 1]);
  try {
    return node.op->plan(*this, inputs);
  } catch (const TooLargeToKeep&) {
    folding_ = false;
    return node.op->plan(*this, inputs);
  }
}

// Each buffer takes the first gap among those that still live.
void Planner::lay_out() {
  for (const Fusion& each : fusions_) {
    const auto is_read_later = [&](Index buffer) { return lives_[buffer].last > each.last; };
    for (const Index buffer : each.step->keep_in_cache(is_read_later)) lives_[buffer].bytes = 0;
  }
  std::vector<Index> buffers(lives_.size()), living;  // by their first use, and by offset
  std::iota(buffers.begin(), buffers.end(), 0);
  std::stable_sort(buffers.begin(), buffers.end(), [&](Index a, Index b) { return lives_[a].first < lives_[b].first; });
  for (const Index buffer : buffers) {
    const Life& life = lives_[buffer];
    if (!life.bytes || plan_.places[buffer].fixed || plan_.places[buffer].output != kAbsent) continue;
    const auto has_ended = [&](Index other) { return lives_[other].last < life.first; };
    living.erase(std::remove_if(living.begin(), living.end(), has_ended), living.end());
    Index offset = 0;
    auto next = living.begin();
    for (; next != living.end() && offset + life.bytes > plan_.places[*next].offset; ++next) {
      offset = plan_.places[*next].offset + lives_[*next].bytes;
    }
    living.insert(next, buffer);
    plan_.places[buffer].offset = offset;
    plan_.bytes = std::max(plan_.bytes, offset + life.bytes);
    if (plan_.bytes > kMostCallBytes) refuse("this call would need more than 16 GiB, which is the limit");
  }
}

Tensor Planner::add_buffer(Type type, const Shape& shape, char* fixed) {
  lives_.push_back({checked_size(shape), round_up(checked_size(shape) * bytes_of(type) + 1, kLine), time_, time_});
  plan_.places.push_back({fixed, fixed ? 0 : checked_size(shape) * bytes_of(type)});
  return {type, shape, dense_strides(shape), {Index(lives_.size()) - 1, 0}};
}

Tensor Planner::make_known(Type type, const Shape& shape) {
  plan_.known.emplace_back().reserve(checked_size(shape) * bytes_of(type) + 1);
  return add_buffer(type, shape, plan_.known.back().data());
}

Tensor Planner::make(Type type, const Shape& shape) {
  if (!folding_) return add_buffer(type, shape, nullptr);
  if (const Index bytes = checked_size(shape) * bytes_of(type); bytes > kAlwaysKeptBytes) {
    if (known_bytes_ + bytes > kKeptBytes) throw TooLargeToKeep{};
    known_bytes_ += bytes;
  }
  return make_known(type, shape);
}

Tensor Planner::make_like(Type type, const Shape& shape, const Tensor& like) {
  // An axis of one place has no order of its own, and stays where it is.
  Shape order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  Index at = 0;
  for (const Index axis : like.memory_order()) {
    if (like.shape[axis] <= 1) continue;
    while (like.shape[at] <= 1) ++at;
    order[at++] = axis;
  }
  return make(type, Tensor{type, shape, shape, {}}.permuted(order).shape).permuted(inverse_of(order));
}

Tensor Planner::known(const Shape& shape, const std::vector<Whole>& values) {
  const Tensor tensor = make_known(Type::whole, shape);
  std::copy(values.begin(), values.end(), frame().at<Whole>(tensor.start));
  return tensor;
}

Tensor Planner::zero(Type type) { return make_known(type, {}); }

std::vector<Whole> Planner::values_of(const Tensor& known) const {
  if (!is_known(known) || known.size() > kMostListed) refuse("it needs a few numbers that are known beforehand");
  std::vector<Whole> values;
  const Whole* data = frame().at<Whole>(known.start);
  if (known.size()) Runs<1>({&known}).each_value([&](auto at) { values.push_back(data[at[0]]); });
  return values;
}

Whole Planner::value_of(const Tensor& known) const {
  if (known.size() != 1) refuse("it needs one number where it has the shape ", known.shape);
  return values_of(known)[0];
}

void Planner::emit(Step step) {
  if (folding_) return step(frame());
  fusing_ = false;
  if (decides()) deciding_steps_.push_back(step);
  plan_.steps.push_back(std::move(step));
}

void Planner::emit_layer(const Tensor& result, Producer producer, bool takes_streams) {
  if (!result.size()) return;
  if (folding_) return producer(frame(), frame().at<float>(result.start), {});
  open_fusion(result, std::move(producer), takes_streams);
}

void Planner::emit_elementwise(Elementwise op, const Tensor& a, const Tensor& b, const Tensor& result) {
  if (!result.size()) return;
  if (folding_) {
    FusedStep step(kernels, 1, result);
    return step.add(op, a, b, result), step(frame());
  }
  if (!fusing_ || decides() || !fusions_.back().step->takes(a, b)) open_fusion(result);
  Fusion& fusion = fusions_.back();
  fusion.step->add(op, a, b, result);
  fusion.last = time_;
  lives_[result.start.buffer].first = fusion.first;
}

// What decides a shape runs in a question too, and so stays apart.
void Planner::open_fusion(const Tensor& result, Producer producer, bool takes_streams) {
  const auto step = std::make_shared<FusedStep>(kernels, threads, result, std::move(producer));
  emit(result, Step([step](const Frame& frame) { (*step)(frame); }, takes_streams));
  fusions_.push_back({step, time_, time_});
  fusing_ = !decides();
}

void Planner::copy(const Tensor& from, const Tensor& to, Index from_stride, Index to_stride) {
  with_type(to.type, [&](auto zero) {
    using T = decltype(zero);
    if (from.shape == to.shape && from.is_dense() && to.is_dense()) {
      return emit(to, [=, count = to.size(), from = from.start, to = to.start](const Frame& frame) {
        std::copy_n(frame.at<T>(from) + frame.step * from_stride, count, frame.at<T>(to) + frame.step * to_stride);
      });
    }
    emit(to, [=, copy = Copy(from.broadcast(to.shape), to), from = from.start, to = to.start](const Frame& frame) {
      copy(frame.at<T>(from) + frame.step * from_stride, frame.at<T>(to) + frame.step * to_stride);
    });
  });
}

Tensor Planner::writable(const Tensor& input) {
  const Life& life = lives_[input.start.buffer];
  const bool is_read_again = life.reads != 1 || (!loops_.empty() && life.first < loops_.back());
  if (!is_known(input) && !is_read_again && !input.overlaps_itself()) return input;
  const Tensor result = make_like(input.type, input.shape, input);
  copy(input, result);
  return result;
}

Tensor Planner::dense(const Tensor& tensor) {
  if (tensor.is_dense()) return {tensor.type, tensor.shape, dense_strides(tensor.shape), tensor.start};
  const Tensor result = make(tensor.type, tensor.shape);
  copy(tensor, result);
  return result;
}

Tensor Planner::reshaped(const Tensor& tensor, const Shape& shape) {
  if (checked_size(shape) != tensor.size()) refuse("the shape ", tensor.shape, " cannot become ", shape);
  if (const auto strides = tensor.size() ? strides_as(tensor, shape) : std::nullopt) {
    return {tensor.type, shape, *strides, tensor.start};
  }
  return {tensor.type, shape, dense_strides(shape), dense(tensor).start};
}

}  // namespace leanlstm
