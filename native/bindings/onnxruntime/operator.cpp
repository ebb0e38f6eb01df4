#include "bindings/onnxruntime/operator.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "bindings/onnxruntime/abi.h"

namespace leanlstm {
namespace {

enum Input { kX, kLengths, kFirstH, kFirstC, kInputs };

std::mutex slots_lock;
std::map<std::int64_t, std::weak_ptr<NodeSlot>> slots;

struct Kernel {
  const ort::Api* api;
  std::shared_ptr<NodeSlot> slot;
};

void check(ort::Status* status) {
  if (status) throw status;
}

// No exception may cross the C interface.
template <class Work>
ort::Status* as_status(const ort::Api& api, const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (ort::Status* status) {
    return status;
  } catch (const std::exception& error) {
    return api.failure(error.what());
  }
}

struct Tensor {
  bool given = false;
  void* data = nullptr;
  std::size_t rank = 0;
  std::int64_t sizes[3] = {};

  // A wanted size of -1 is any.
  void require(const char* name, std::initializer_list<std::int64_t> wanted) const {
    const auto fits = [](std::int64_t want, std::int64_t size) { return want < 0 || want == size; };
    if (!given || (rank == wanted.size() && std::equal(wanted.begin(), wanted.end(), sizes, fits))) return;
    const auto text = [](const std::int64_t* sizes, std::size_t count) {
      std::string listed;
      for (std::size_t at = 0; at < count; ++at) {
        listed += (at ? ", " : "") + (sizes[at] < 0 ? "any" : std::to_string(sizes[at]));
      }
      return "(" + listed + ")";
    };
    throw std::invalid_argument(std::string(name) + " must have shape " + text(wanted.begin(), wanted.size()) +
                                ", not " + (rank > 3 ? std::to_string(rank) + " dimensions" : text(sizes, rank)));
  }

  template <class T>
  std::vector<T> copy(Index count) const {
    return given ? std::vector<T>(static_cast<T*>(data), static_cast<T*>(data) + count) : std::vector<T>();
  }
};

Tensor read_input(const ort::Api& api, ort::Context* context, std::size_t index) {
  std::size_t count;
  const ort::Value* value = nullptr;
  check(api.input_count(context, &count));
  if (index < count) check(api.input(context, index, &value));
  Tensor tensor;
  if (!(tensor.given = value)) return tensor;
  ort::Shape* shape;
  check(api.shape(value, &shape));
  ort::Status* status = api.rank(shape, &tensor.rank);
  if (!status && tensor.rank <= 3) status = api.sizes(shape, tensor.sizes, tensor.rank);
  api.release(shape);
  check(status);
  check(api.data(value, &tensor.data));
  return tensor;
}

float* make_output(const ort::Api& api, ort::Context* context, std::size_t index,
                   std::initializer_list<std::int64_t> sizes) {
  ort::Value* value;
  void* data;
  check(api.output(context, index, sizes.begin(), sizes.size(), &value));
  check(api.data(value, &data));
  return static_cast<float*>(data);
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

void compute(const ort::Api& api, NodeSlot& slot, ort::Context* context) {
  if (!slot.network) throw std::logic_error("this node's engine has been released");
  const Network& network = *slot.network;
  Tensor in[kInputs];
  for (std::size_t index = 0; index < kInputs; ++index) in[index] = read_input(api, context, index);
  const Index inputs = network.inputs(), cells = network.cells(), hidden = network.h_width();
  in[kX].require("X", {-1, -1, inputs});
  const Index steps = in[kX].sizes[0], batch = in[kX].sizes[1], state = cells * batch * hidden;
  in[kLengths].require("sequence_lens", {batch});
  in[kFirstH].require("initial_h", {cells, batch, hidden});
  in[kFirstC].require("initial_c", {cells, batch, network.c_width()});
  const auto* lengths = static_cast<const std::int32_t*>(in[kLengths].data);
  const auto mask = lengths ? live_steps(lengths, steps, batch) : std::vector<std::uint8_t>();
  if (slot.taps) {
    slot.calls.push_back({steps, batch, in[kX].copy<float>(steps * batch * inputs), in[kFirstH].copy<float>(state),
                          in[kFirstC].copy<float>(cells * batch * network.c_width()),
                          in[kLengths].copy<std::int32_t>(batch)});
  }

  const auto last_state = [&](std::size_t index, const Tensor& first) {
    float* values = make_output(api, context, index, {cells, batch, hidden});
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
  call.x = {static_cast<float*>(in[kX].data), batch * inputs, inputs};
  call.y = {make_output(api, context, 0, {steps, cells, batch, hidden}), state, hidden};
  call.y.cell_stride = batch * hidden;
  call.h = last_state(1, in[kFirstH]);
  call.c = network.c_width() ? last_state(2, in[kFirstC]) : make_output(api, context, 2, {cells, batch, 0});
  network.run(call);
}

ort::Status* create(const ort::Operator*, const ort::Api* api, const ort::KernelInfo* info, void** kernel) {
  return as_status(*api, [&] {
    std::int64_t number;
    check(api->attribute(info, "port", &number));
    const std::lock_guard guard(slots_lock);
    const auto found = slots.find(number);
    auto slot = found == slots.end() ? nullptr : found->second.lock();
    if (!slot) throw std::invalid_argument("this graph runs only in the session that leanlstm made for it");
    *kernel = new Kernel{api, std::move(slot)};
  });
}

ort::Operator lstm_operator() {
  using Self = const ort::Operator*;
  ort::Operator made{};
  made.version = ort::kVersion;
  made.name = [](Self) { return "LSTM"; };  // for every kind; saved graphs have this name
  made.provider = [](Self) { return "CPUExecutionProvider"; };
  made.inputs = [](Self) -> std::size_t { return kInputs; };
  made.input_type = [](Self, std::size_t index) { return index == kLengths ? ort::kInt32 : ort::kFloat; };
  made.input_need = [](Self, std::size_t index) { return index == kX ? ort::kRequired : ort::kOptional; };
  made.input_memory = [](Self, std::size_t) { return ort::kDefaultMemory; };
  made.outputs = [](Self) -> std::size_t { return 3; };
  made.output_type = [](Self, std::size_t) { return ort::kFloat; };
  made.output_need = [](Self, std::size_t) { return ort::kRequired; };
  made.create = create;
  made.compute = [](void* given, ort::Context* context) {
    const Kernel& kernel = *static_cast<Kernel*>(given);
    return as_status(*kernel.api, [&] { compute(*kernel.api, *kernel.slot, context); });
  };
  made.destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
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

#ifdef _WIN32
#define LEANLSTM_EXPORT __declspec(dllexport)
#else
#define LEANLSTM_EXPORT __attribute__((visibility("default")))
#endif

// ONNX Runtime looks this name up in the extension.
extern "C" LEANLSTM_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  const ort::Api& api = *base->get_api(ort::kVersion);
  return as_status(api, [&] {
    // Sessions refer to both for as long as they live.
    static const ort::Operator lstm = lstm_operator();
    static ort::Domain* const domain = [&] {
      ort::Domain* made;
      check(api.create_domain("ai.leanlstm", &made));
      check(api.add_operator(made, &lstm));
      return made;
    }();
    check(api.add_domain(options, domain));
  });
}

}  // namespace leanlstm
