// WebAssembly with relaxed SIMD's dot product of bytes.
//
// A host reads its second operand as unsigned or as signed, so this is built for each, and dispatch.cpp tries which is
// exact. Relaxed SIMD's multiply-add is not used, since it rounds differently from host to host.
#pragma once

#define LEANLSTM_HAS_OWN_DOT
#include "simd/portable.h"

namespace leanlstm {
namespace {

using Quad = Ints;

LEANLSTM_INLINE Quad splat_quad(const void* from) {
#ifdef LEANLSTM_MULTIPLIES_SIGNED_BYTES  // the base's rounding has added kLevelOffset
  return wasm_v128_load32_splat(from) ^ wasm_i8x16_const_splat(-kLevelOffset);
#else
  return wasm_v128_load32_splat(from);
#endif
}

LEANLSTM_INLINE Ints add_dot(Ints sums, Ints weights, Quad x) {
  return wasm_i32x4_relaxed_dot_i8x16_i7x16_add(weights, x, sums);
}

}  // namespace
}  // namespace leanlstm
