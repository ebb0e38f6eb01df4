#include "executor/workspace.h"

namespace leanlstm {

Workspace& Workspace::of_this_thread() {
  static thread_local Workspace own;
  return own;
}

}  // namespace leanlstm
