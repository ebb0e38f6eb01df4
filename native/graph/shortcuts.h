// Finds work whose result nothing needs, once a graph has its parts.
#pragma once

#include "graph/planner.h"

namespace leanlstm {

// The graph's body, with some nodes marked:
//
//   by_ids    An embedding whose rows go only to a network that has them as its table passes on just their ids.
//   unpadded  A narrowed network whose outputs reach only linear layers that read just its units leaves out the zeros.
Block with_shortcuts(const Graph& graph, const std::vector<Runner>& parts);

}  // namespace leanlstm
