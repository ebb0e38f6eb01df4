// Hands NumPy arrays to the training passes.
#pragma once

#include <nanobind/nanobind.h>

namespace leanlstm {

void bind_training(nanobind::module_& module);

}  // namespace leanlstm
