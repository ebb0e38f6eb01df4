// What our operators for ONNX Runtime share: errors, tensors, and a node that runs a whole graph.
#pragma once

#include <algorithm>

#include "bindings/onnxruntime/abi.h"
#include "graph/model.h"

namespace leanlstm::ort {

constexpr const char* kDomain = "ai.leanlstm";

inline void check(Status* status) {
  if (status) throw status;
}

// No exception may cross the C interface.
template <class Work>
Status* as_status(const Api& api, const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (Status* status) {
    return status;
  } catch (const std::exception& error) {
    return api.failure(error.what());
  }
}

struct Input : Given {
  bool given;
  int type;
};

inline Input read_input(const Api& api, Context* context, std::size_t index) {
  std::size_t count, rank = 0;
  const Value* value = nullptr;
  check(api.input_count(context, &count));
  if (index < count) check(api.input(context, index, &value));
  Input input{};
  if (!(input.given = value)) return input;
  Shape* shape;
  std::int64_t sizes[kMostAxes];
  check(api.shape(value, &shape));
  Status* status = api.type(shape, &input.type);
  if (!status) status = api.rank(shape, &rank);
  if (!status && rank <= kMostAxes) status = api.sizes(shape, sizes, rank);
  api.release(shape);
  check(status);
  if (rank > kMostAxes) refuse("an input has more than ", kMostAxes, " axes, which is the limit");
  std::copy_n(sizes, input.rank = rank, input.shape);
  check(api.data(value, const_cast<void**>(&input.data)));
  return input;
}

template <class Sizes = std::initializer_list<Index>>
void* make_output(const Api& api, Context* context, std::size_t index, const Sizes& shape, int type) {
  std::int64_t sizes[kMostAxes];
  std::copy(shape.begin(), shape.end(), sizes);
  Value* value;
  check(api.output(context, index, sizes, shape.size(), &value));
  if (!value) refuse("the node's output ", Index(index + 1), " has no name");
  Shape* made;
  int found;
  check(api.shape(value, &made));
  Status* status = api.type(made, &found);
  api.release(made);
  check(status);
  if (found != type) refuse("the graph declares another type for the node's output ", Index(index + 1));
  void* data;
  check(api.data(value, &data));
  return data;
}

// The node has the inputs and outputs of `model`. `observe` is given the inputs of a call that succeeded.
template <class Observe>
void run_graph(const Api& api, Context* context, const Model& model, const Observe& observe) {
  constexpr int kTypes[] = {kFloat, kInt32, kInt64, kBool};  // by Element
  const Graph& graph = model.graph();
  std::size_t taken, made;
  check(api.input_count(context, &taken));
  check(api.output_count(context, &made));
  if (taken != graph.inputs.size() || made != graph.outputs.size()) {
    refuse("the node must have ", Index(graph.inputs.size()), " inputs and ", Index(graph.outputs.size()), " outputs");
  }
  Given inputs[kMostPorts];
  void* outputs[kMostPorts];
  for (std::size_t at = 0; at < taken; ++at) {
    const Input input = read_input(api, context, at);
    const int element = int(graph.inputs[at].element);
    if (input.type != kTypes[element]) refuse(graph.inputs[at].label, " must be ", kElementNames[element]);
    inputs[at] = input;
  }
  const auto plan = model.plan(inputs);
  for (std::size_t at = 0; at < made; ++at) {
    outputs[at] = make_output(api, context, at, plan->outputs[at].shape, kTypes[int(graph.outputs[at].element)]);
  }
  model.run(*plan, inputs, outputs);
  observe(inputs);
}

// With any inputs and outputs, and as yet no name and no kernel.
inline Operator variadic_operator() {
  using Self = const Operator*;
  Operator made{};
  made.version = kVersion;
  made.provider = [](Self) { return "CPUExecutionProvider"; };
  made.inputs = made.outputs = [](Self) -> std::size_t { return 1; };
  made.input_type = made.output_type = [](Self, std::size_t) { return kAnyType; };
  made.input_need = made.output_need = [](Self, std::size_t) { return kVariadic; };
  made.input_memory = [](Self, std::size_t) { return kDefaultMemory; };
  made.fewest_inputs = made.fewest_outputs = [](Self) { return 1; };
  made.inputs_are_alike = made.outputs_are_alike = [](Self) { return 0; };
  return made;
}

// Sessions refer to the operators and their domain for as long as they live, so neither is ever freed.
template <Operator (*... make)()>
Status* register_operators(SessionOptions* options, const ApiBase* base) {
  const Api* api = base->get_api(kVersion);
  if (!api) return base->get_api(1)->failure("leanlstm's operators need ONNX Runtime 1.17 or newer");
  return as_status(*api, [&] {
    static const Operator operators[] = {make()...};
    static Domain* const domain = [&] {
      Domain* made;
      check(api->create_domain(kDomain, &made));
      for (const Operator& each : operators) check(api->add_operator(made, &each));
      return made;
    }();
    check(api->add_domain(options, domain));
  });
}

}  // namespace leanlstm::ort

#ifdef _WIN32
#define LEANLSTM_ENTRY extern "C" __declspec(dllexport)
#else
#define LEANLSTM_ENTRY extern "C" __attribute__((visibility("default")))
#endif
