// What reads the windows of an image whose channels are adjacent: a depthwise convolution, pooling, and the copy that
// makes rows of them for a map. Nothing is read past a row's end.
#pragma once

#include "ops/elementwise.h"

namespace leanlstm {
namespace {

// P pixels by V vectors of channels. Unless they are `whole`, there is one, of which `lanes` count.
template <Pooling pooling, int P, int V, bool whole>
LEANLSTM_INLINE void pool_tile(const WindowRun& run, const Filter& filter, Index pixel, Index channel, Index lanes) {
  const auto read = [&](const float* from, int v) __attribute__((always_inline)) {
    return whole ? load<Floats>(from + v * kLanes) : load_first(from, lanes);
  };
  Floats totals[P][V];
  LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
    const Floats first = pooling == Pooling::largest ? splat(-__builtin_inff())
                         : filter.bias               ? read(filter.bias + channel, v)
                                                     : Floats{};
    LEANLSTM_UNROLLED(int p = 0; p < P; ++p) totals[p][v] = first;
  }
  for (const Tap* tap = run.taps; tap != run.taps + run.count; ++tap) {
    const float* x = tap->x + pixel * run.step + channel;
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      Floats weights{};
      if constexpr (pooling == Pooling::weighted)
        weights = read(filter.weights + tap->number * filter.stride + channel, v);
      LEANLSTM_UNROLLED(int p = 0; p < P; ++p) {
        const Floats values = read(x + p * run.step, v);
        totals[p][v] = pooling == Pooling::weighted ? multiply_add(weights, values, totals[p][v])
                       : pooling == Pooling::sum    ? totals[p][v] + values
                                                    : maximum(totals[p][v], values);
      }
    }
  }
  LEANLSTM_UNROLLED(int p = 0; p < P; ++p) {
    float* out = run.out + (pixel + p) * run.out_stride + channel;
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) store_first(out + v * kLanes, totals[p][v], whole ? kLanes : lanes);
  }
}

template <Pooling pooling, int P>
LEANLSTM_INLINE void pool_pixels(const WindowRun& run, const Filter& filter, Index pixel) {
  Index at = 0;
  for (; at + 2 * kLanes <= run.channels; at += 2 * kLanes) pool_tile<pooling, P, 2, true>(run, filter, pixel, at, 0);
  if (at + kLanes <= run.channels) pool_tile<pooling, P, 1, true>(run, filter, pixel, at, 0), at += kLanes;
  if (at < run.channels) pool_tile<pooling, P, 1, false>(run, filter, pixel, at, run.channels - at);
}

template <Pooling pooling>
void pool_as(const WindowRun run, const Filter filter) {
  Index pixel = 0;
  for (; pixel + 4 <= run.pixels; pixel += 4) pool_pixels<pooling, 4>(run, filter, pixel);
  for (; pixel < run.pixels; ++pixel) pool_pixels<pooling, 1>(run, filter, pixel);
}

void pool_windows(Pooling pooling, const WindowRun& run, const Filter& filter) {
  if (pooling == Pooling::weighted) return pool_as<Pooling::weighted>(run, filter);
  pooling == Pooling::sum ? pool_as<Pooling::sum>(run, filter) : pool_as<Pooling::largest>(run, filter);
}

// Tap by tap, so that what one writes beyond its end is overwritten by the next.
void copy_windows(const WindowRun& given, Index taps) {
  const WindowRun run = given;
  const Tap *tap = run.taps, *const end = run.taps + run.count;
  for (Index number = 0; number < taps;) {
    const Index first = number;
    const float* x = tap != end && tap->number == number ? tap->x : nullptr;
    if (x) {  // with those that follow it in memory
      for (; tap != end && tap->number == number && tap->x == x + (number - first) * run.channels; ++tap) ++number;
    } else {
      number = tap == end ? taps : tap->number;
    }
    const Index count = (number - first) * run.channels, whole = count / kLanes * kLanes;
    float* out = run.out + first * run.channels;
    if (x && count < kLanes) {  // as in the first layer of most models
      for (Index left = run.pixels; left > 0; --left, out += run.out_stride, x += left ? run.step : 0) {
        store(out, load_first(x, count));
      }
      continue;
    }
    for (Index pixel = 0; pixel < run.pixels; ++pixel, out += run.out_stride) {
      const float* from = x ? x + pixel * run.step : nullptr;
      for (Index at = 0; !x && at < count; at += kLanes) store(out + at, Floats{});
      for (Index at = 0; x && at < whole; at += kLanes) store(out + at, load<Floats>(from + at));
      if (x && whole < count) store(out + whole, load_first(from + whole, count - whole));
    }
  }
}

}  // namespace
}  // namespace leanlstm
