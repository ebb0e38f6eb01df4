#include "bindings/onnxruntime/session_operators.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "bindings/onnxruntime/nodes.h"

namespace leanlstm {
namespace {

enum Input { kX, kLengths, kFirstH, kFirstC, kInputs };

std::mutex slots_lock;
std::map<std::int64_t, std::weak_ptr<NodeSlot>> slots;

struct Kernel {
  const ort::Api* api;
  std::shared_ptr<NodeSlot> slot;
};

// A wanted size of -1 is any.
void require(const ort::Input& input, const char* name, std::initializer_list<Index> wanted) {
  const auto fits = [](Index want, Index size) { return want < 0 || want == size; };
  if (!input.given || std::equal(wanted.begin(), wanted.end(), input.shape, input.shape + input.rank, fits)) return;
  const auto text = [](const Index* sizes, std::size_t count) {
    std::string listed;
    for (std::size_t at = 0; at < count; ++at)
      listed += (at ? ", " : "") + (sizes[at] < 0 ? "any" : text_of(sizes[at]));
    return "(" + listed + ")";
  };
  refuse(name, " must have shape ", text(wanted.begin(), wanted.size()), ", not ", text(input.shape, input.rank));
}

Copied copy_of(const Given& input, Index bytes) {
  const Shape shape(input.shape, input.shape + input.rank);
  const char* data = static_cast<const char*>(input.data);
  return {shape, data ? std::string(data, checked_size(shape) * bytes) : ""};
}

// [steps][batch]; empty if every row has all the steps.
std::vector<std::uint8_t> live_steps(const std::int32_t* lengths, Index steps, Index batch) {
  if (std::all_of(lengths, lengths + batch, [&](Index length) { return length == steps; })) return {};
  std::vector<std::uint8_t> mask(steps * batch);
  for (Index row = 0; row < batch; ++row) {
    if (lengths[row] < 0 || lengths[row] > steps) {
      throw std::invalid_argument("sequence_lens holds " + std::to_string(lengths[row]) + ", and X has " +
                                  std::to_string(steps) + " steps");
    }
    for (Index step = 0; step < lengths[row]; ++step) mask[step * batch + row] = 1;
  }
  return mask;
}

void run_network(const ort::Api& api, NodeSlot& slot, ort::Context* context) {
  if (!slot.network) throw std::logic_error("this node's engine has been released");
  const Network& network = *slot.network;
  ort::Input in[kInputs];
  for (std::size_t index = 0; index < kInputs; ++index) in[index] = ort::read_input(api, context, index);
  const Index inputs = network.inputs(), cells = network.cells(), hidden = network.h_width();
  require(in[kX], "X", {-1, -1, inputs});
  const Index steps = in[kX].shape[0], batch = in[kX].shape[1], state = cells * batch * hidden;
  require(in[kLengths], "sequence_lens", {batch});
  require(in[kFirstH], "initial_h", {cells, batch, hidden});
  require(in[kFirstC], "initial_c", {cells, batch, network.c_width()});
  const auto* lengths = static_cast<const std::int32_t*>(in[kLengths].data);
  const auto mask = lengths ? live_steps(lengths, steps, batch) : std::vector<std::uint8_t>();
  if (slot.taps) slot.calls.push_back({copy_of(in[0], 4), copy_of(in[1], 4), copy_of(in[2], 4), copy_of(in[3], 4)});

  const auto output = [&](std::size_t index, std::initializer_list<Index> shape) {
    return static_cast<float*>(ort::make_output(api, context, index, shape, ort::kFloat));
  };
  const auto last_state = [&](std::size_t index, const ort::Input& first) {
    float* values = output(index, {cells, batch, hidden});
    first.given ? std::copy_n(static_cast<const float*>(first.data), state, values) : std::fill_n(values, state, 0.0f);
    // ONNX Runtime's own node ends a row of no steps in zeros.
    for (Index at = 0; lengths && at < cells * batch; ++at) {
      if (!lengths[at % batch]) std::fill_n(values + at * hidden, hidden, 0.0f);
    }
    return values;
  };
  NetworkCall call{};
  call.steps = steps;
  call.attendance = {batch, nullptr, mask.empty() ? nullptr : mask.data()};
  call.x = {static_cast<float*>(const_cast<void*>(in[kX].data)), batch * inputs, inputs};
  call.y = {output(0, {steps, cells, batch, hidden}), state, hidden};
  call.y.cell_stride = batch * hidden;
  call.h = last_state(1, in[kFirstH]);
  call.c = network.c_width() ? last_state(2, in[kFirstC]) : output(2, {cells, batch, 0});
  network.run(call);
}

void run_region(const ort::Api& api, NodeSlot& slot, ort::Context* context) {
  if (!slot.model) throw std::logic_error("this node's engine has been released");
  ort::run_graph(api, context, *slot.model, [&](const Given* inputs) {
    if (!slot.taps) return;
    auto& copies = slot.calls.emplace_back();
    for (const Port& port : slot.model->graph().inputs) copies.push_back(copy_of(*inputs++, bytes_of(port.element)));
  });
}

ort::Status* create(const ort::Operator*, const ort::Api* api, const ort::KernelInfo* info, void** kernel) {
  return ort::as_status(*api, [&] {
    std::int64_t number;
    ort::check(api->attribute(info, "port", &number));
    const std::lock_guard guard(slots_lock);
    const auto found = slots.find(number);
    auto slot = found == slots.end() ? nullptr : found->second.lock();
    if (!slot) throw std::invalid_argument("this graph runs only in the session that leanlstm made for it");
    *kernel = new Kernel{api, std::move(slot)};
  });
}

template <void (*run)(const ort::Api&, NodeSlot&, ort::Context*)>
ort::Operator with_slot() {
  ort::Operator made = ort::variadic_operator();
  made.create = create;
  made.compute = [](void* given, ort::Context* context) {
    const Kernel& kernel = *static_cast<Kernel*>(given);
    return ort::as_status(*kernel.api, [&] { run(*kernel.api, *kernel.slot, context); });
  };
  made.destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return made;
}

ort::Operator lstm_operator() {
  using Self = const ort::Operator*;
  ort::Operator made = with_slot<run_network>();
  made.name = [](Self) { return "LSTM"; };  // for every kind; saved graphs have this name
  made.inputs = [](Self) -> std::size_t { return kInputs; };
  made.input_type = [](Self, std::size_t index) { return index == kLengths ? ort::kInt32 : ort::kFloat; };
  made.input_need = [](Self, std::size_t index) { return index == kX ? ort::kRequired : ort::kOptional; };
  made.outputs = [](Self) -> std::size_t { return 3; };
  made.output_type = [](Self, std::size_t) { return ort::kFloat; };
  made.output_need = [](Self, std::size_t) { return ort::kRequired; };
  return made;
}

ort::Operator region_operator() {
  ort::Operator made = with_slot<run_region>();
  made.name = [](const ort::Operator*) { return "Region"; };
  return made;
}

}  // namespace

std::shared_ptr<NodeSlot> open_slot() {
  static std::int64_t opened = 0;
  const std::lock_guard guard(slots_lock);
  for (auto at = slots.begin(); at != slots.end();) at = at->second.expired() ? slots.erase(at) : std::next(at);
  auto slot = std::make_shared<NodeSlot>();
  slots[slot->number = ++opened] = slot;
  return slot;
}

// ONNX Runtime looks this name up in the extension.
LEANLSTM_ENTRY ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return ort::register_operators<lstm_operator, region_operator>(options, base);
}

}  // namespace leanlstm
