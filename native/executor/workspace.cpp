#include "executor/workspace.h"

#include "executor/per_thread.h"

namespace leanlstm {

Workspace& Workspace::of_this_thread() { return per_thread<Workspace>(); }

}  // namespace leanlstm
