// The parts of the Python module. _native.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>

namespace leanlstm {

void bind_engines(nanobind::module_& module);
void bind_files(nanobind::module_& module);
void bind_graphs(nanobind::module_& module);
void bind_training(nanobind::module_& module);
void bind_onnx(nanobind::module_& module);

}  // namespace leanlstm
