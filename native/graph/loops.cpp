// The operators that repeat a block. It is planned once, so a step allocates nothing.
#include <algorithm>

#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr Index kMostOpenSteps = 100'000;  // of a loop that might never end

Tensor copy_of(Planner& p, const Tensor& given) {
  const Tensor own = p.make(given.type, given.shape);
  return p.copy(given, own), own;
}

// Puts the first of `results` where the next step reads them.
void carry(Planner& p, Tensors results, const Tensors& carried) {
  const auto is_in_place = [&](std::size_t at) {
    const Tensor &result = results[at], &own = carried[at];
    return result.start.buffer == own.start.buffer && result.start.bytes == own.start.bytes && result.is_dense();
  };
  for (std::size_t at = 0; at < carried.size(); ++at) {
    require_same_type(results[at], carried[at]);
    if (results[at].shape != carried[at].shape) {
      refuse("a value that it carries changes its shape from ", carried[at].shape, " to ", results[at].shape);
    }
    const auto holds = [&](const Tensor& each) { return each.start.buffer == results[at].start.buffer; };
    if (!is_in_place(at) && std::any_of(carried.begin(), carried.end(), holds)) results[at] = copy_of(p, results[at]);
  }
  for (std::size_t at = 0; at < carried.size(); ++at) {
    if (!is_in_place(at)) p.copy(results[at], carried[at]);
  }
}

// The steps, the number of carried values, those values, and sequences, to the last carried values and new sequences.
Tensors scan(Planner& p, const Tensors& in) {
  const Whole steps = p.value_of(in[0]), count = p.value_of(in[1]);
  const Block& body = p.node().branches[0];
  if (steps < 0 || steps > kMostValues) refuse("it cannot have ", steps, " steps");
  if (count < 0 || count > Index(std::min(body.arguments.size(), body.results.size()))) {
    refuse("it cannot carry ", count, " values");
  }
  Tensors carried, outputs;
  for (Index at = 0; at < count; ++at) carried.push_back(copy_of(p, in[2 + at]));
  auto step = p.repeated([&] {
    Tensors arguments = outputs = carried;
    for (auto each = in.begin() + 2 + count; each != in.end(); ++each) {
      if (!each->rank() || each->shape[0] != steps) refuse("it has ", steps, " steps, and a sequence of ", each->shape);
      const Tensor first = each->without(0);
      p.copy(first, arguments.emplace_back(p.make(first.type, first.shape)), each->strides[0], 0);
    }
    const Tensors results = p.follow(body, arguments);
    for (auto each = results.begin() + count; each != results.end(); ++each) {
      Shape shape = each->shape;
      shape.insert(shape.begin(), steps);
      p.copy(*each, outputs.emplace_back(p.make(each->type, shape)).without(0), 0, each->size());
    }
    carry(p, results, carried);
  });
  const auto repeat = [steps, step = std::move(step)](Frame frame) {
    for (frame.step = 0; frame.step < steps; ++frame.step) {
      for (const Step& each : step) each(frame);
    }
  };
  p.emit(Step(repeat, true));
  return outputs;
}

// The most steps and the carried values, to the last of those. It goes on while the first of them is not zero.
Tensors loop_while(Planner& p, const Tensors& in) {
  const Whole most = p.value_of(in[0]);
  const Block& body = p.node().branches[0];
  if (in.size() < 2 || in[1].size() != 1 || in[1].type != Type::whole) refuse("its condition must be one flag");
  if (body.results.size() != body.arguments.size()) refuse("it must carry all that its body gives");
  Tensors carried;
  for (auto each = in.begin() + 1; each != in.end(); ++each) carried.push_back(copy_of(p, *each));
  auto step = p.repeated([&] { carry(p, p.follow(body, carried), carried); });
  p.emit([most, &label = p.node().label, flag = carried[0].start, step = std::move(step)](const Frame& frame) {
    for (Index taken = 0; taken < most && *frame.at<Whole>(flag); ++taken) {
      if (taken == kMostOpenSteps) refuse("the loop ", label, " has not ended after ", taken, " steps, the limit");
      for (const Step& each : step) each(frame);
    }
  });
  return carried;
}

}  // namespace

Operators loop_operators() { return {{"scan", "kka*", scan, 0, false, 2}, {"while", "ka*", loop_while, 0, false, 1}}; }

}  // namespace leanlstm
