// Working memory, and the processor modes that kernels run under.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "kernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace leanlstm {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Floats from one row of a buffer to the next: an odd number of cache lines, so that rows fall in different cache sets.
constexpr Index row_stride(Index width) { return (ceil_div(width * 4, kLine) | 1) * (kLine / 4); }

inline std::size_t addressable(Index bytes) {
  if (bytes < 0 || bytes > PTRDIFF_MAX) throw std::bad_alloc();
  return bytes;
}

// Memory that is kept from call to call, so that a repeated call allocates nothing.
template <class T>
class Buffer {
 public:
  T* data() const { return data_.get(); }
  Index capacity() const { return capacity_; }

  // The contents are lost when it grows. One further line may be read, as the last gates of a row are.
  void reserve(Index count) {
    if (count <= capacity_) return;
    data_.reset();
    capacity_ = 0;
    const std::size_t bytes = addressable(count * sizeof(T) + kLine);
    data_.reset(static_cast<T*>(::operator new(bytes, std::align_val_t(kLine))));
    std::memset(data_.get(), 0, bytes);
    capacity_ = count;
  }

  void release_if_over(Index bytes) {
    if (capacity_ * Index(sizeof(T)) > bytes) *this = {};
  }

 private:
  struct Free {
    void operator()(T* data) const { ::operator delete(data, std::align_val_t(kLine)); }
  };
  std::unique_ptr<T, Free> data_;
  Index capacity_ = 0;
};

// While it lives, this thread rounds to nearest and flushes subnormals, on which a fading state would run many times
// slower. The caller's modes come back afterwards.
class KernelMode {
 public:
  KernelMode() {
#if defined(__x86_64__)
    saved_ = _mm_getcsr();
    if (is_changed()) _mm_setcsr(kModes | (saved_ & kFlags));
#elif defined(__aarch64__)
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{1} << 24) : "memory");
#endif
  }

  ~KernelMode() {
#if defined(__x86_64__)
    if (is_changed()) _mm_setcsr(unsigned(saved_));
#elif defined(__aarch64__)
    asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory");
#endif
  }

  KernelMode(const KernelMode&) = delete;
  KernelMode& operator=(const KernelMode&) = delete;

 private:
  static constexpr unsigned kModes = 0x9fc0, kFlags = 0x3f;  // of x86

  bool is_changed() const { return (saved_ & ~kFlags) != kModes; }

  std::uint64_t saved_ = 0;
};

}  // namespace leanlstm
