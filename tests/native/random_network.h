// Networks that mix every kind of cell and of factor.
#pragma once

#include "description.h"

namespace leanlstm::sweep {

// The entry of a manifest. With `integers`, factors have any precision. `table` holds the rows that the first layer
// remembers, if any.
Json random_network(Random& random, Description& description, Index inputs, Index hidden, bool integers,
                    const Values& table);

// So that small networks too are cut into chunks and shared among threads.
void draw_schedule(Random random, Network& network);

}  // namespace leanlstm::sweep
