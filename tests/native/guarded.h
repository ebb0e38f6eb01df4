// Arrays that end where an unreadable page begins, so that one byte too many is a crash. Sanitizers miss some vector
// loads, and an emulator has none.
#pragma once

#include <algorithm>
#include <vector>

#include "emulator.h"
#include "executor/scratch.h"
#include "packer/memory.h"
#include "pages.h"

namespace leanlstm::sweep {

inline const Index kSlackBytes = kEmulatedAvx2 ? 32 : 0;

// Owns all the arrays of one case.
class Guarded : public Memory {
 public:
  Guarded() = default;
  Guarded(const Guarded&) = delete;

  template <class T>
  T* zeros(Index count) {
    const Index usable = round_up(count * sizeof(T) + kSlackBytes, page_bytes());
    char* end = pages_.emplace_back(pages_before_guard(usable)).get() + usable;
    return reinterpret_cast<T*>(end - kSlackBytes) - count;
  }

  void reserve(Index) override {}
  char* take(Index bytes) override { return zeros<char>(bytes); }

  template <class T>
  T* copy(const std::vector<T>& values) {
    T* to = zeros<T>(values.size());
    std::copy(values.begin(), values.end(), to);
    return to;
  }

 private:
  std::vector<std::shared_ptr<char>> pages_;
};

}  // namespace leanlstm::sweep
