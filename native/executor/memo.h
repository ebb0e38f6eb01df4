// The results of a map for inputs that come again and again, found by the bits of the input.
#pragma once

#include "executor/chain.h"

namespace leanlstm {

struct Memo {
  struct Slot {
    std::uint32_t hash, entry;  // entries count from 1; 0 is a free slot
  };

  Index entries = 0, inputs = 0;
  const float* keys = nullptr;  // [entries][inputs]
  float* results = nullptr;     // [entries][stride], in whole vectors
  Index stride = 0;
  Slot* slots = nullptr;  // more of them than entries
  Index slot_count = 0;

  bool empty() const { return entries == 0; }
  // Writes `results` and `slots`, which start as zeros. Call it once, before any `find`.
  void fill(const Kernels& kernels, const Chain& chain, const float* bias) const;
  // The result for `row`, or null.
  const float* find(const Kernels& kernels, const float* row) const;

 private:
  Slot& slot_for(const float* row, std::uint32_t hash) const;
};

}  // namespace leanlstm
