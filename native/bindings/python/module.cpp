#include "bindings/python/module.h"

#include "dispatch.h"

namespace nb = nanobind;
using namespace leanlstm;

NB_MODULE(_native, module) {
  // Daemon threads and module-level engines outlive the interpreter's last collection.
  nb::set_leak_warnings(false);

  module.def("instruction_sets", [] {
    nb::list sets;
    for (const auto& [kernels, supported, emulated] : instruction_sets()) {
      sets.append(nb::make_tuple(kernels->name, kernels->lanes, supported, emulated));
    }
    return sets;
  });

  module.def("active_instruction_set", [] { return active_kernels().name; });

  bind_engines(module);
  bind_files(module);
  bind_graphs(module);
  bind_training(module);
  bind_onnx(module);
}
