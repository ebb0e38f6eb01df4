// How work is cut into chunks and shared among threads. None of this changes a result.
#pragma once

#include "executor/network.h"
#include "loader/parts.h"

namespace leanlstm {

inline void schedule(Cell& cell, const stored::Cell& stored) {
  constexpr Index kSmallestChunk = 32 << 10, kLargestChunk = 4 << 20;  // bytes of gates; the first is about an L1 cache
  constexpr Index kSliceBytes = 128 << 10;  // a smaller slice of recurrent weights is done before two cores exchange h
  constexpr Index kPrivateCache = 512 << 10;  // weights up to this size are cheap for every core to read in full
  constexpr Index kTurnBytes = 14 << 10;      // twice as many recurrent weights still fit an L1 cache
  // Between chunks the input and recurrent weights push each other out of the cache, so large ones want long chunks.
  // Small ones stay put, and short chunks keep the gates beside them.
  cell.chunk_rows =
      std::max<Index>(16, std::clamp(stored.bytes() / 2, kSmallestChunk, kLargestChunk) / stored.bias->bytes);
  const stored::Map& last = stored.gate.empty() ? stored.recurrent : stored.gate;
  cell.max_slices = std::max<Index>(1, last.factors.back().bytes() / kSliceBytes);
  cell.thread_rows = stored.recurrent.bytes() <= kPrivateCache ? 2 : 16;
  cell.takes_turns = stored.recurrent.bytes() <= kTurnBytes;
}

// The fewest rows (steps x batch) for which a call through that many bytes of weights uses more than one thread.
inline Index parallel_rows(Index bytes) {
  constexpr Index kParallelWork = 6 << 20;  // less takes about as long as waking a worker
  return ceil_div(kParallelWork, std::max<Index>(1, bytes));
}

inline Index span_rows(const Network& network) {
  constexpr Index kSpanBytes = 2 << 20;  // of one layer's outputs, kept for the next layer
  return std::max<Index>(256, kSpanBytes / Index(sizeof(float)) / network.outputs());
}

}  // namespace leanlstm
