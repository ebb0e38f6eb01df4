// The kinds of cell, as far as the loader, the packer and the executor must know them. core/cells.py has the equations.
#pragma once

#include <cstdint>

namespace leanlstm {

using Index = std::int64_t;  // also where addresses have 32 bits, so that no check of a size can overflow

struct Kind {
  const char* name;  // in a file
  Index gates;
  Index activations;  // that a variant names
  bool has_c;         // a second state beside h
  // Whether the update needs the recurrent sums apart from the input's.
  bool sums_apart;
  bool has_recurrent_bias;  // added to the recurrent sums of the last gate
  // The last gates, whose recurrent product reads not h but what a first stage makes of it. They have no such bias.
  Index later_gates;
};

// `Kernels::cells` follows this order.
inline constexpr Kind kKinds[] = {
    {"lstm", 4, 3, true, false, false, 0},
    {"gru", 3, 2, false, true, true, 0},
    {"gru_reset_first", 3, 2, false, true, false, 1},
    {"rnn_tanh", 1, 1, false, false, false, 0},
    {"rnn_relu", 1, 1, false, false, false, 0},
};
constexpr Index kKindCount = sizeof kKinds / sizeof *kKinds;

}  // namespace leanlstm
