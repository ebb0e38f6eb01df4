#pragma once

#include <nanobind/nanobind.h>

namespace leanlstm {

void bind_onnx(nanobind::module_& module);

}  // namespace leanlstm
