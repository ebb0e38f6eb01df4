// Networks that mix every kind of cell. The same draws give the same network for any instruction set.
#pragma once

#include "guarded.h"
#include "network.h"
#include "random.h"

namespace leanlstm::sweep {

// With `integers`, factors have any precision. `table` holds the rows that the first layer remembers, if any.
Network random_network(Random random, const Kernels& kernels, Index inputs, Index hidden, bool integers,
                       const Values& table, Guarded& memory);

}  // namespace leanlstm::sweep
