// The windows of a convolution or a pooling, over images whose channels are adjacent.
#pragma once

#include <algorithm>

#include "executor/scratch.h"

namespace leanlstm {

// How a window moves along one axis, which has `length` pixels, `stride` floats apart, and gives `count` outputs.
struct Sweep {
  Index length = 1, stride = 0, size = 1, step = 1, dilation = 1, before = 0, count = 1;

  Index place(Index output, Index tap) const { return output * step - before + tap * dilation; }
  bool has(Index place) const { return 0 <= place && place < length; }
};

struct Windows {
  Index images, image_stride, channels;
  Sweep down, across;
  Index group_stride = 0;  // from one group's channels to the next's

  Index taps() const { return down.size * across.size; }
  Index count() const { return images * down.count * across.count; }

  // Calls visit(run, its first pixel) for the pixels from `first` to `end`. `table` has room for all taps.
  template <class Visit>
  void each_run(const float* x, Index first, Index end, Tap* table, const Visit& visit) const {
    const Index spare = across.length - 1 - across.place(0, across.size - 1);
    const Index inner_end = spare < 0 ? 0 : std::min(across.count, spare / across.step + 1);
    Index column = first % across.count, row = first / across.count % down.count;
    x += first / across.count / down.count * image_stride;
    while (first < end) {
      const bool is_inner = across.place(column, 0) >= 0 && column < inner_end;
      WindowRun run{table, 0, is_inner ? std::min(end - first, inner_end - column) : 1, 0, channels, nullptr, 0};
      if (run.pixels > 1) run.step = across.step * across.stride;
      for (Index high = 0; high < down.size; ++high) {
        const Index y = down.place(row, high);
        for (Index wide = 0; down.has(y) && wide < across.size; ++wide) {
          const Index at = across.place(column, wide);
          if (across.has(at))
            table[run.count++] = {x + y * down.stride + at * across.stride, high * across.size + wide};
        }
      }
      visit(run, first);
      if ((first += run.pixels) == end || (column += run.pixels) < across.count) continue;
      column = 0;
      if (++row == down.count) row = 0, x += image_stride;
    }
  }
};

// Element-wise work that follows a layer. It takes each range of the layer's values while those are in cache.
struct Epilogue {
  void (*call)(const void* context, Index first, Index end) = nullptr;
  const void* context = nullptr;

  void operator()(Index first, Index end) const { call ? call(context, first, end) : void(); }
};

}  // namespace leanlstm
