// Random choices that are the same on every machine, so that a case's number is enough to repeat it.
#pragma once

#include <initializer_list>
#include <vector>

#include "kernels.h"

namespace leanlstm::sweep {

using Values = std::vector<float>;

class Random {
 public:
  explicit Random(Index seed) : state_(seed * 0x9e3779b97f4a7c15u) { next(); }

  Index between(Index least, Index most) { return least + next() % (most - least + 1); }
  bool one_in(Index count) { return between(1, count) == 1; }
  float within(float limit) { return (next() * 0x1p-31f - 1) * limit; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
  }

  // As often as not, at the edge of a vector or a panel.
  Index size(Index most) {
    const Index edge = pick({4, 8, 16, 32, 64}), near = edge + between(-1, 1);
    return one_in(2) && near <= most ? near : between(1, most);
  }

  Values values(Index count, float limit = 1) {
    Values result(count);
    for (float& value : result) value = within(limit);
    return result;
  }

 private:
  std::uint32_t next() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return state_ >> 32;
  }

  std::uint64_t state_;
};

}  // namespace leanlstm::sweep
