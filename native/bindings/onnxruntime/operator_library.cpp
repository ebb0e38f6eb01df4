// The operator library, which needs no Python. Its one operator, "Model", has a saved Model as its attribute "model",
// and that model's inputs and outputs. The attribute "threads" is optional.
#include "bindings/onnxruntime/nodes.h"
#include "dispatch.h"
#include "loader/saved_model.h"

namespace leanlstm {
namespace {

struct Kernel {
  const ort::Api* api;
  SavedModel saved;
};

ort::Status* create(const ort::Operator*, const ort::Api* api, const ort::KernelInfo* info, void** kernel) {
  return ort::as_status(*api, [&] {
    std::size_t size = 0;  // with a closing zero
    ort::check(api->attribute(info, "model", nullptr, &size));
    std::string bytes(size, '\0');
    ort::check(api->attribute(info, "model", bytes.data(), &size));
    std::int64_t threads = 1;
    if (ort::Status* absent = api->attribute(info, "threads", &threads)) api->release(absent);
    if (threads < 1) refuse("the node's threads must be at least 1, not ", Index(threads));
    const Kernels& kernels = active_kernels();
    try {
      *kernel = new Kernel{api, SavedModel(source_of({bytes.data(), size - 1}), kernels, usable_threads(threads))};
    } catch (const std::invalid_argument& error) {
      refuse("leanlstm cannot load the node's model: ", error.what());
    }
  });
}

ort::Operator model_operator() {
  ort::Operator made = ort::variadic_operator();
  made.name = [](const ort::Operator*) { return "Model"; };
  made.create = create;
  made.compute = [](void* given, ort::Context* context) {
    const Kernel& kernel = *static_cast<Kernel*>(given);
    return ort::as_status(*kernel.api,
                          [&] { ort::run_graph(*kernel.api, context, kernel.saved.model(), [](const Given*) {}); });
  };
  made.destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return made;
}

}  // namespace

LEANLSTM_ENTRY ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return ort::register_operators<model_operator>(options, base);
}

}  // namespace leanlstm
