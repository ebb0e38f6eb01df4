// Arrays that end where an unreadable page begins, so that one byte too many is a crash. Sanitizers miss some vector
// loads, and an emulator has none.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "emulator.h"
#include "executor/scratch.h"
#include "packer/memory.h"

namespace leanlstm::sweep {

inline const Index kSlackBytes = kEmulatedAvx2 ? 32 : 0;

// Owns all the arrays of one case.
class Guarded : public Memory {
 public:
  Guarded() = default;
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    for (const auto& [start, bytes] : mappings_) munmap(start, bytes);
  }

  template <class T>
  T* zeros(Index count) {
    const Index page = sysconf(_SC_PAGESIZE), usable = round_up(count * sizeof(T) + kSlackBytes, page);
    void* start = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    mappings_.emplace_back(start, usable + page);
    char* end = static_cast<char*>(start) + usable;
    if (mprotect(end, page, PROT_NONE) != 0) throw std::bad_alloc();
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
  std::vector<std::pair<void*, Index>> mappings_;
};

}  // namespace leanlstm::sweep
