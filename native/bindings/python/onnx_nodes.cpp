#include <nanobind/stl/vector.h>

#include "bindings/onnxruntime/session_operators.h"
#include "bindings/python/module.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// A session may outlive this, and must then find no network.
struct OwnedSlot {
  std::shared_ptr<NodeSlot> slot = open_slot();

  OwnedSlot() = default;
  OwnedSlot(const OwnedSlot&) = delete;
  ~OwnedSlot() { slot->network = nullptr, slot->model = nullptr; }
};

void plug(OwnedSlot& self, const Network& network) {
  if (network.layers.size() != 1 || network.spare_cells || network.h_width() != network.layers[0][0].width) {
    throw nb::value_error("a recurrent node has one layer, and no projection");
  }
  self.slot->network = &network;
}

nb::list untap(OwnedSlot& self) {
  nb::list calls;
  for (const auto& inputs : self.slot->calls) {
    nb::list call;
    for (const auto& [shape, bytes] : inputs) call.append(nb::make_tuple(shape, nb::bytes(bytes.data(), bytes.size())));
    calls.append(call);
  }
  self.slot->calls.clear();
  self.slot->taps = false;
  return calls;
}

}  // namespace

void bind_onnx(nb::module_& module) {
  nb::class_<OwnedSlot>(module, "NodeSlot")
      .def(nb::init<>())
      .def_prop_ro("number", [](const OwnedSlot& self) { return self.slot->number; })
      .def("plug", plug)
      .def("plug", [](OwnedSlot& self, const Model& model) { self.slot->model = &model; })
      .def("tap", [](OwnedSlot& self) { self.slot->taps = true; })
      .def("untap", untap);
}

}  // namespace leanlstm
