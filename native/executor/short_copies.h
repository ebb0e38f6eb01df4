// Copies of rows that are too short for a call of the library to pay.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace leanlstm {

using FourFloats = float __attribute__((vector_size(16), aligned(4), may_alias));

// Takes every `step`th value, and returns the end of the copy. The two rows must not overlap.
inline float* copy_every(Index step, const float* from, Index count, float* to) {
  constexpr Index kLongRow = 128;
  if (step == 1 && count >= kLongRow) return std::copy_n(from, count, to);
  if (step > 2 || count < 4) {
    for (Index at = 0; at < count; ++at) to[at] = from[step * at];
    return to + count;
  }
  const auto read = [&](Index at) { return *reinterpret_cast<const FourFloats*>(from + at); };
  const auto copy = [&](Index at) {
    FourFloats four = read(step * at);
    if (step == 2) four = FourFloats{four[0], four[2], read(2 * at + 3)[1], read(2 * at + 3)[3]};
    *reinterpret_cast<FourFloats*>(to + at) = four;
  };
  for (Index at = 0; at < count - 4; at += 4) copy(at);
  return copy(count - 4), to + count;
}

}  // namespace leanlstm
