// Where the buffers of one call lie, and the steps that work on them.
//
// A call may be for several streams. Each buffer then has one more first axis, and each step is done for all of them
// before the next, so that a layer reads its weights once.
#pragma once

#include <functional>

#include "executor/workspace.h"
#include "graph/graph.h"

namespace leanlstm {

// Where a buffer lies: in `fixed` memory if its values are known beforehand, in one of the caller's outputs, or else in
// the workspace.
struct Place {
  char* fixed;
  Index stride;  // bytes from one stream's to the next's
  Index offset = 0, output = kAbsent;
};

struct Frame {
  const Place* places;
  Workspace* workspace;
  void* const* outputs;
  Index laid_out = 1, stream = 0, streams = 1;  // how many there are, and those that the step is for
  Index step = 0;                               // of the innermost loop

  template <class T>
  T* at(Address address) const {
    const Place& place = places[address.buffer];
    char* start = place.fixed               ? place.fixed
                  : place.output != kAbsent ? static_cast<char*>(outputs[place.output])
                                            : workspace->values.data() + place.offset * laid_out;
    return reinterpret_cast<T*>(start + stream * place.stride + address.bytes);
  }

  // The values from one stream's to the next's.
  template <class T>
  Index apart(Address address) const {
    return places[address.buffer].stride / Index(sizeof(T));
  }

  Frame only(Index which) const { return {places, workspace, outputs, laid_out, stream + which, 1, step}; }
};

// Unless it `takes_streams`, it is called for each in turn.
class Step {
 public:
  template <class Work, class = std::enable_if_t<!std::is_same_v<Work, Step>>>
  Step(Work work, bool takes_streams = false) : work_(std::move(work)), takes_streams_(takes_streams) {}

  void operator()(const Frame& frame) const {
    if (frame.streams == 1 || takes_streams_) return work_(frame);
    for (Index stream = 0; stream < frame.streams; ++stream) work_(frame.only(stream));
  }

 private:
  std::function<void(const Frame&)> work_;
  bool takes_streams_;
};

}  // namespace leanlstm
