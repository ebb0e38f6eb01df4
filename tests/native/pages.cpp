#include "pages.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace leanlstm::sweep {

#ifdef _WIN32
Index page_bytes() { return 4096; }

std::shared_ptr<char> pages_before_guard(Index bytes) {
  char* start = static_cast<char*>(VirtualAlloc(nullptr, bytes + page_bytes(), MEM_RESERVE, PAGE_NOACCESS));
  if (!start) throw std::bad_alloc();
  std::shared_ptr<char> pages(start, [](char* own) { VirtualFree(own, 0, MEM_RELEASE); });
  if (bytes && !VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE)) throw std::bad_alloc();
  return pages;
}
#else
Index page_bytes() { return sysconf(_SC_PAGESIZE); }

std::shared_ptr<char> pages_before_guard(Index bytes) {
  const Index all = bytes + page_bytes();
  void* start = mmap(nullptr, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  std::shared_ptr<char> pages(static_cast<char*>(start), [all](char* own) { munmap(own, all); });
  if (mprotect(pages.get() + bytes, page_bytes(), PROT_NONE) != 0) throw std::bad_alloc();
  return pages;
}
#endif

}  // namespace leanlstm::sweep
