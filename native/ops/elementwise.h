// The plain arithmetic of a graph, on rows of any length. Nothing is read or written past a row's end.
#pragma once

#include "cells/activations.h"

namespace leanlstm {
namespace {

LEANLSTM_INLINE Floats read_some(Strided from, Index first, Index count) {
  if (from.step == 0) return splat(*from.data);
  if (from.step == 1) return count == kLanes ? load<Floats>(from.data + first) : load_first(from.data + first, count);
  Floats values{};
  for (Index lane = 0; lane < count; ++lane) values[lane] = from.data[(first + lane) * from.step];
  return values;
}

// Apart for each function, or a short row would first pay for the constants of all. A cheap one takes several vectors
// at once, or the loop would cost as much as the work.
template <int kAtOnce, class Function>
__attribute__((noinline)) void map_rows(const Strided& first, const Strided& second, Index rows, Index count,
                                        float* out, Function function) {
  Strided a = first, b = second;
  for (; rows > 0; --rows, a.data += rows ? a.row_step : 0, b.data += rows ? b.row_step : 0, out += count) {
    Index at = 0;
    const auto whole_vectors = [&](const auto& other) __attribute__((always_inline)) {
      const auto one = [&](Index from) __attribute__((always_inline)) {
        store(out + from, function(load<Floats>(a.data + from), other(from)));
      };
      for (; kAtOnce > 1 && at + kAtOnce * kLanes <= count; at += kAtOnce * kLanes) {
        LEANLSTM_UNROLLED(int v = 0; v < kAtOnce; ++v) one(at + v * kLanes);
      }
      for (; at + kLanes <= count; at += kLanes) one(at);
    };
    if (a.step == 1 && b.step == 1) {
      whole_vectors([&](Index from) { return load<Floats>(b.data + from); });
    } else if (a.step == 1 && b.step == 0) {
      const Floats same = splat(*b.data);
      whole_vectors([same](Index) { return same; });
    }
    for (; at < count; at += kLanes) {
      const Index some = lesser(kLanes, count - at);
      store_first(out + at, function(read_some(a, at, some), read_some(b, at, some)), some);
    }
  }
}

// e^x is 2^n e^r, with r as small as can be. Two halves of 2^n reach both infinity and zero.
LEANLSTM_INLINE Floats exponential(Floats x) {
  constexpr float kSeries[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  constexpr float kLogTwoHigh = 0.693359375f, kLogTwoLow = -2.12194440e-4f, kRounder = 0x1.8p23f;
  x = at_least(at_most(x, splat(90)), splat(-110));
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Floats r = multiply_add(n, splat(-kLogTwoLow), multiply_add(n, splat(-kLogTwoHigh), x));
  const Bits whole = Bits(shifted) - Bits(splat(kRounder)), half = Bits(Ints(whole) >> 1);
  return polynomial(Abreast<1>{r}, kSeries).at[0] * Floats((half + 127) << 23) * Floats((whole - half + 127) << 23);
}

// x is 2^n m, with m as near 1 as can be, and log(m) is twice atanh((m - 1) / (m + 1)).
LEANLSTM_INLINE Floats natural_log(Floats x) {
  constexpr float kSeries[] = {2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2}, kInfinity = __builtin_inff();
  const Ints n = Ints(Bits(x) - Bits(splat(0.70710678f))) >> 23;
  const Floats m = Floats(Bits(x) - (Bits(n) << 23)), s = (m - 1) / (m + 1);
  const Floats found = multiply_add(to_floats(n), splat(0.69314718f), s * polynomial(Abreast<1>{s * s}, kSeries).at[0]);
  return x > 0 ? (x < kInfinity ? found : x) : x == 0 ? splat(-kInfinity) : splat(__builtin_nanf(""));
}

// Its power series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
LEANLSTM_INLINE Floats error_function(Floats x) {
  constexpr float kSeries[] = {-1 / 1320.f, 1 / 216.f, -1 / 42.f, 1 / 10.f, -1 / 3.f, 1};
  constexpr float kTail[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
  const Floats size = Floats(Bits(x) & 0x7fffffff), t = 1 / multiply_add(size, splat(0.3275911f), splat(1));
  const Floats far = 1 - polynomial(Abreast<1>{t}, kTail).at[0] * exponential(-x * x);
  return size < 0.5f ? x * 1.12837917f * polynomial(Abreast<1>{x * x}, kSeries).at[0] : x < 0 ? -far : far;
}

// e^x - 1 below zero. Near zero that takes its power series, as the difference would lose digits.
LEANLSTM_INLINE Floats exponential_linear(Floats x) {
  constexpr float kSeries[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1};
  return x < -0.25f ? exponential(x) - 1 : x < 0 ? x * polynomial(Abreast<1>{x}, kSeries).at[0] : x;
}

// The compiler makes one instruction of it, as kernels are built with -fno-math-errno.
LEANLSTM_INLINE Floats square_root(Floats x) {
  LEANLSTM_UNROLLED(int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// A NaN in either one is the result.
LEANLSTM_INLINE Floats maximum(Floats a, Floats b) { return b != b ? b : at_least(a, b); }
LEANLSTM_INLINE Floats minimum(Floats a, Floats b) { return b != b ? b : at_most(a, b); }

void elementwise(Elementwise op, const Strided& first, const Strided& second, Index rows, Index count, float* out) {
#define LEANLSTM_CASE(name, expression)                     \
  case Elementwise::name:                                   \
    return map_rows <                                       \
           Elementwise::name<Elementwise::sigmoid ? 4 : 1>( \
               first, second, rows, count, out, [](Floats a, [[maybe_unused]] Floats b) { return expression; })
  switch (op) {
    LEANLSTM_CASE(add, a + b);
    LEANLSTM_CASE(subtract, a - b);
    LEANLSTM_CASE(multiply, a * b);
    LEANLSTM_CASE(divide, a / b);
    LEANLSTM_CASE(maximum, maximum(a, b));
    LEANLSTM_CASE(minimum, minimum(a, b));
    LEANLSTM_CASE(leaky_relu, a < 0 ? a * b : a);
    LEANLSTM_CASE(sigmoid, 1 / (1 + exponential(-a)));  // a cell's own stops short, which a logarithm would show
    LEANLSTM_CASE(tanh, tanh_of(Abreast<1>{a}).at[0]);
    LEANLSTM_CASE(exp, exponential(a));
    LEANLSTM_CASE(sqrt, square_root(a));
    LEANLSTM_CASE(log, natural_log(a));
    LEANLSTM_CASE(erf, error_function(a));
    LEANLSTM_CASE(elu, exponential_linear(a));
  }
#undef LEANLSTM_CASE
}

// In halves, so that the rounding of a long row does not add up.
float sum_of(const float* row, Index count) {
  if (count > 256 * kLanes) return sum_of(row, count / 2) + sum_of(row + count / 2, count - count / 2);
  Floats sums[4] = {};
  Index at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    LEANLSTM_UNROLLED(int v = 0; v < 4; ++v) sums[v] += load<Floats>(row + at + v * kLanes);
  }
  for (; at < count; at += kLanes) sums[0] += read_some({row, 1}, at, lesser(kLanes, count - at));
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

float largest_of(const float* row, Index count) {
  Floats peaks = splat(row[0]);
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) peaks = maximum(peaks, load<Floats>(row + at));
  float peak = row[0];
  const auto note = [&](float value) { peak = value > peak || value != value ? value : peak; };
  for (int lane = 0; lane < kLanes; ++lane) note(peaks[lane]);
  for (; at < count; ++at) note(row[at]);
  return peak;
}

// A few rows at a time, so that a wide matrix is still read in order.
void pool_rows(Elementwise op, const RowMajor& matrix, Index outputs, float* out) {
  constexpr Index kRows = 16;
  for (Index first = 0; first < matrix.inputs; first += kRows) {
    for (Index at = 0; at < outputs; at += kLanes) {
      const Index count = lesser(kLanes, outputs - at);
      Floats pooled = read_some({first ? out : matrix.values, 1}, at, count);
      for (Index row = first ? first : 1; row < lesser(first + kRows, matrix.inputs); ++row) {
        const Floats values = read_some({matrix.values + row * matrix.stride, 1}, at, count);
        pooled = op == Elementwise::add ? pooled + values : maximum(pooled, values);
      }
      store_first(out + at, pooled, count);
    }
  }
}

}  // namespace
}  // namespace leanlstm
