// Lays weights out as kernels.h describes, in arrays no longer than it promises.
#pragma once

#include "guarded.h"
#include "weights.h"

namespace leanlstm::sweep {

// Which output stands in each place of whole vectors; -1 for padding.
std::vector<Index> packed_order(Index outputs, Index lanes, bool gates);

// Rows of `width` values, each padded with zeros to whole vectors.
float* pack_rows(const Values& values, Index width, Index lanes, Guarded& memory);
// A value for each output.
float* pack_vector(const Values& values, Index lanes, bool gates, Guarded& memory);
Factor pack(const Weights& weights, Index lanes, Guarded& memory);

}  // namespace leanlstm::sweep
