#include "onnx/binding.h"

#include "onnx/operator.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// A session may outlive this, and must then find no network.
struct OwnedPort {
  std::shared_ptr<Port> port = open_port();

  OwnedPort() = default;
  OwnedPort(const OwnedPort&) = delete;
  ~OwnedPort() { port->network = nullptr; }
};

template <class T>
nb::bytes bytes_of(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

void plug(OwnedPort& self, const Network& network) {
  if (network.layers.size() != 1 || network.cell_outputs() != network.hidden()) {
    throw nb::value_error("an LSTM node has one layer, and no projection");
  }
  self.port->network = &network;
}

nb::list untap(OwnedPort& self) {
  nb::list calls;
  for (const auto& [steps, batch, x, h, c, lengths] : self.port->calls) {
    calls.append(nb::make_tuple(steps, batch, bytes_of(x), bytes_of(h), bytes_of(c), bytes_of(lengths)));
  }
  self.port->calls.clear();
  self.port->taps = false;
  return calls;
}

}  // namespace

void bind_onnx(nb::module_& module) {
  nb::class_<OwnedPort>(module, "Port")
      .def(nb::init<>())
      .def_prop_ro("number", [](const OwnedPort& self) { return self.port->number; })
      .def("plug", plug)
      .def("tap", [](OwnedPort& self) { self.port->taps = true; })
      .def("untap", untap);
}

}  // namespace leanlstm
