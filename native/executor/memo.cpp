#include "executor/memo.h"

#include <algorithm>

namespace leanlstm {

// The slot that holds `row`, or else the free one where it belongs.
Memo::Slot& Memo::slot_for(const float* row, std::uint32_t hash) const {
  for (Index at = std::uint64_t(hash) * slot_count >> 32;; at = at + 1 < slot_count ? at + 1 : 0) {
    Slot& slot = slots[at];
    if (!slot.entry) return slot;
    if (slot.hash == hash && !std::memcmp(keys + (slot.entry - 1) * inputs, row, inputs * sizeof(float))) return slot;
  }
}

void Memo::fill(const Kernels& kernels, const Chain& chain, const float* bias) const {
  constexpr Index kChunkRows = 96;
  ChainRunner runner;
  runner.reserve(chain, kChunkRows);
  const KernelMode mode;
  for (Index first = 0; first < entries; first += kChunkRows) {
    runner.start_with(kernels, chain, keys + first * inputs, inputs, std::min(kChunkRows, entries - first));
    runner.advance();
    runner.finish(0, panel_count(kernels, chain.outputs()), false, {bias}, results + first * stride, stride);
  }
  for (Index entry = 0; entry < entries; ++entry) {
    const std::uint32_t hash = kernels.hash_row(keys + entry * inputs, inputs);
    slot_for(keys + entry * inputs, hash) = {hash, std::uint32_t(entry + 1)};
  }
}

const float* Memo::find(const Kernels& kernels, const float* row) const {
  const Slot& slot = slot_for(row, kernels.hash_row(row, inputs));
  return slot.entry ? results + (slot.entry - 1) * stride : nullptr;
}

}  // namespace leanlstm
