// Calls that take and return a framework's tensors through DLPack's C exchange API, without being built against the
// framework. Going by way of NumPy would cost more than a small step does. Each returns None for what it does not take.
#pragma once

#include <nanobind/nanobind.h>

#include "executor/affine.h"
#include "executor/network.h"

namespace leanlstm {

// As torch.nn.LSTM: (y, h, c), or (y, h) for a kind without a c. The whole state may be None.
nanobind::object run_tensors(const Network& network, nanobind::handle x, nanobind::handle h, nanobind::handle c,
                             bool batch_first);

// As torch.nn.LSTMCell: (h, c), or (h,).
nanobind::object step_tensors(const Network& network, nanobind::handle x, nanobind::handle h, nanobind::handle c);

// As torch.nn.Linear, for up to three dimensions.
nanobind::object run_tensor(const Affine& affine, nanobind::handle x);

// As torch.nn.Embedding, for int64 ids of one or two dimensions, all in range. `weight` is float32.
nanobind::object look_up(nanobind::handle ids, nanobind::handle weight);

// A NumPy array on the memory of a float32 tensor whose features are adjacent. It keeps the tensor alive.
nanobind::object view_rows(nanobind::handle tensor);

}  // namespace leanlstm
