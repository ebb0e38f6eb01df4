#include "packer/memory.h"

#include <cstdlib>

#include "executor/scratch.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace leanlstm {
namespace {

char* aligned(void* start, Index multiple) {
  return static_cast<char*>(start) + (-reinterpret_cast<std::uintptr_t>(start) & (multiple - 1));
}

}  // namespace

void Arena::reserve(Index bytes) {
#ifdef MADV_HUGEPAGE
  if (constexpr Index kHugePage = 2 << 20; bytes >= kHugePage) {
    const Index size = bytes + kHugePage, whole = bytes / kHugePage * kHugePage;
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    block_.reset(pages, [size](void* start) { munmap(start, size); });
    next_ = aligned(pages, kHugePage);
    madvise(next_, whole, MADV_HUGEPAGE);  // a kernel without them refuses, which does no harm
    madvise(next_ + whole, bytes - whole, MADV_NOHUGEPAGE);
    return;
  }
#endif
  block_.reset(std::calloc(addressable(bytes + kLine), 1), [](void* start) { std::free(start); });
  if (!block_) throw std::bad_alloc();
  next_ = aligned(block_.get(), kLine);
}

char* Arena::take(Index bytes) {
  char* piece = next_;
  next_ += round_up(bytes, kLine);
  return piece;
}

}  // namespace leanlstm
