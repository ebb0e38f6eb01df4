// The operators of a session that Python made, whose weights stay in Python's objects. "Region" runs a graph. "LSTM"
// runs a network of one layer: its inputs are X, sequence_lens, initial_h and initial_c, and its outputs Y, Y_h and
// Y_c, all as the standard LSTM has them in layout 0. For a kind without a c, Y_c is empty.
#pragma once

#include "graph/model.h"

namespace leanlstm {

// An input of one call. One that was not given has no bytes.
struct Copied {
  Shape shape;
  std::string bytes;
};

// Joins a node to a network or a graph. A node names its slot by number, so an ONNX graph never holds an address.
// Change a slot only while its session is idle, and tap it from one thread.
struct NodeSlot {
  std::int64_t number;
  const Network* network = nullptr;
  const Model* model = nullptr;
  bool taps = false;
  std::vector<std::vector<Copied>> calls;
};

std::shared_ptr<NodeSlot> open_slot();

}  // namespace leanlstm
