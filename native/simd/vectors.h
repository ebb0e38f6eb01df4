// The vector types, and what the compiler's vector extensions do well on every instruction set. The including header
// defines kLanes first, and kNarrowGroups: a layer of up to that many vectors of units has a loop of its own size.
// Everything has internal linkage, for the reason given in kernels.h.
#pragma once

#include "kernels.h"

#define LEANLSTM_QUOTE(name) #name
#define LEANLSTM_NAME(name) LEANLSTM_QUOTE(name)
#define LEANLSTM_INLINE inline __attribute__((always_inline))
// GCC keeps an array of vectors in registers only if every loop over it is unrolled.
#define LEANLSTM_UNROLLED _Pragma("GCC unroll 32") for

namespace leanlstm {
namespace {

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = std::int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));

template <class T>
LEANLSTM_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LEANLSTM_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

LEANLSTM_INLINE Floats splat(float value) { return value - Floats{}; }
LEANLSTM_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
LEANLSTM_INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }

LEANLSTM_INLINE const float* row_of(const Addend& addend, Index row) {
  return addend.rows ? addend.rows[row] : addend.data + row * addend.stride;
}

LEANLSTM_INLINE Ints lane_numbers() {
  constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Hides how a pointer came about. GCC would otherwise address each vector of a tile by an index of its own, which
// costs more than the arithmetic does when sums are short.
template <class T>
LEANLSTM_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace
}  // namespace leanlstm
