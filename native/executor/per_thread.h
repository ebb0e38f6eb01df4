// One object of a type for each thread, made at its first use and destroyed as the thread ends.
#pragma once

#ifdef __MINGW32__
#include <memory>

#include "win32.h"
#endif

namespace leanlstm {

template <class T>
T& per_thread() {
#ifdef __MINGW32__  // it can free a thread_local before it runs its destructor: GCC's bug 80816
  static const win32::ThreadSlot slot([](void* own) { delete static_cast<T*>(own); });
  if (void* own = slot.get()) return *static_cast<T*>(own);
  auto made = std::make_unique<T>();
  slot.set(made.get());
  return *made.release();
#else
  static thread_local T own;
  return own;
#endif
}

}  // namespace leanlstm
