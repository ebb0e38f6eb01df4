// What the engine asks of Windows. It is kept apart, since the system's header defines macros such as `near`.
#pragma once

#include <cstdio>
#include <string>

#include "kernels.h"

namespace leanlstm::win32 {

// Zero if the system cannot tell.
Index allowed_cores();

// Empty if it is not set. `getenv` would read a copy that misses what a program with another C runtime has set since.
std::string variable(const char* name);

// As `fopen`, whose paths are in a code page that lacks most letters, but for one in UTF-8.
std::FILE* open_to_read(const char* path);

// A pointer for each thread, which starts as null and is given to `destroy` as the thread ends.
class ThreadSlot {
 public:
  explicit ThreadSlot(void (*destroy)(void*));
  void* get() const;
  void set(void* value) const;

 private:
  unsigned long index_;
};

}  // namespace leanlstm::win32
