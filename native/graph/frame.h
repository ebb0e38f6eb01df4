// Where the buffers of one call lie.
#pragma once

#include "executor/workspace.h"
#include "graph/graph.h"

namespace leanlstm {

// Where a buffer lies: in `fixed` memory if its values are known beforehand, in one of the caller's outputs, or else in
// the workspace.
struct Place {
  char* fixed;
  Index offset, output = kAbsent;
};

struct Frame {
  const Place* places;
  Workspace* workspace;
  void* const* outputs;
  Index step = 0;  // of the innermost loop

  template <class T>
  T* at(Address address) const {
    const Place& place = places[address.buffer];
    char* start = place.fixed               ? place.fixed
                  : place.output != kAbsent ? static_cast<char*>(outputs[place.output])
                                            : workspace->values.data() + place.offset;
    return reinterpret_cast<T*>(start + address.bytes);
  }
};

}  // namespace leanlstm
