// Which instruction sets were built, and which of them this CPU and operating system can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels.h"

namespace leanlstm {

struct InstructionSet {
  const Kernels* kernels;
  bool supported;
  bool emulated;  // another instruction set's tiles, for tests
};

// Slowest first.
const std::vector<InstructionSet>& instruction_sets();

// Throws unless `name` is supported.
const Kernels& kernels_named(std::string_view name);

// Those that the variable LEANLSTM_ISA names, or else the fastest that this CPU runs.
const Kernels& active_kernels();

}  // namespace leanlstm
