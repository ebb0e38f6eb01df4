// An operator for ONNX Runtime that runs a network of one layer. Its inputs are X, sequence_lens, initial_h and
// initial_c, and its outputs Y, Y_h and Y_c, all as the standard LSTM has them in layout 0. For a kind without a c, Y_c
// is empty.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "executor/network.h"

namespace leanlstm {

// Copies of one call's inputs. Those that were not given are empty.
struct TappedCall {
  Index steps, batch;
  std::vector<float> x, h, c;
  std::vector<std::int32_t> lengths;
};

// Joins a node to a network. A node names its slot by number, so a graph never holds an address.
// Change a slot only while its session is idle, and tap it from one thread.
struct NodeSlot {
  std::int64_t number;
  const Network* network = nullptr;
  bool taps = false;
  std::vector<TappedCall> calls;
};

std::shared_ptr<NodeSlot> open_slot();

}  // namespace leanlstm
