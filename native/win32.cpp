#include "win32.h"

#include <new>

#include "loader/array.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

namespace leanlstm::win32 {
namespace {

// The pool's threads, threads' destructors and ONNX Runtime all point into this library, so it is never unloaded.
[[maybe_unused]] const bool is_pinned = [] {
  static const wchar_t within = 0;
  HMODULE module;
  return GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, &within, &module);
}();

}  // namespace

Index allowed_cores() {
  DWORD_PTR allowed, all;
  return GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) ? __builtin_popcountll(allowed) : 0;
}

std::string variable(const char* name) {
  std::string value(GetEnvironmentVariableA(name, nullptr, 0), '\0');
  value.resize(GetEnvironmentVariableA(name, value.data(), DWORD(value.size())));
  return value;
}

std::FILE* open_to_read(const char* path) {
  const int size = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, nullptr, 0);
  if (!size) refuse("the path must be in UTF-8");
  std::wstring wide(size, L'\0');
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide.data(), size);
  return _wfopen(wide.c_str(), L"rb");
}

ThreadSlot::ThreadSlot(void (*destroy)(void*)) : index_(FlsAlloc(destroy)) {
  if (index_ == FLS_OUT_OF_INDEXES) throw std::bad_alloc();
}

void* ThreadSlot::get() const { return FlsGetValue(index_); }

void ThreadSlot::set(void* value) const {
  if (!FlsSetValue(index_, value)) throw std::bad_alloc();
}

}  // namespace leanlstm::win32
