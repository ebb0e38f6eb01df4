// Copies between two views of one shape.
#pragma once

#include <algorithm>
#include <cstring>

#include "executor/short_copies.h"
#include "graph/tensor.h"

namespace leanlstm {

class Copy {
 public:
  Copy(const Tensor& from, const Tensor& to) : runs_(in_order_of(to, from, to)) {
    if (to.type == Type::real && runs_.steps[1] == 1 && std::abs(runs_.steps[0]) > 1) {
      across_ = runs_.take([](const auto& loop) { return loop.strides[0] == 1; });
    }
  }

  template <class T>
  void operator()(const T* in, T* out) const {
    const Index length = runs_.length, step = runs_.steps[0];
    if (across_.count) {
      runs_.each([&](auto at) { transpose(in + at[0], out + at[1]); });
    } else if (runs_.steps[1] != 1 || (step != 0 && step != 1)) {
      runs_.each_value([&](auto at) { out[at[1]] = in[at[0]]; });
    } else if (step) {
      runs_.each([&](auto at) { copy_run(in + at[0], out + at[1]); });
    } else {
      runs_.each([&](auto at) { std::fill_n(out + at[1], length, in[at[0]]); });
    }
  }

 private:
  static Runs<2> in_order_of(const Tensor& leader, const Tensor& from, const Tensor& to) {
    const Shape order = leader.memory_order();
    const Tensor source = from.permuted(order), target = to.permuted(order);
    return Runs<2>({&source, &target});
  }

  void copy_run(const Whole* in, Whole* out) const { std::copy_n(in, runs_.length, out); }
  void copy_run(const float* in, float* out) const { copy_every(1, in, runs_.length, out); }

  void transpose(const Whole*, Whole*) const {}

  // In squares of four, which every vector unit can shuffle, and in narrow strips, whose cache lines are used up before
  // others take their sets.
  void transpose(const float* in, float* out) const {
    using Four = FourFloats;
    constexpr Index kBand = 512;
    const Index rows = across_.count, columns = runs_.length, from = runs_.steps[0], to = across_.strides[1];
    const Index high = rows / 4 * 4, wide = columns / 4 * 4, strip = rows > columns ? 8 : 16;
    for (Index band = 0; band < high; band += kBand) {
      for (Index first = 0; first < wide; first += strip) {
        for (Index row = band; row < std::min(high, band + kBand); row += 4) {
          for (Index at = row; at < row + 4 && first % 16 == 0; ++at) {  // the rows are too many for the CPU to follow
            __builtin_prefetch(out + at * to + std::min(first + 32, columns - 1), 1);
          }
          for (Index column = first; column < std::min(wide, first + strip); column += 4) {
            const auto read = [&](int at) { return *reinterpret_cast<const Four*>(in + (column + at) * from + row); };
            const auto write = [&](int at, Four x) { *reinterpret_cast<Four*>(out + (row + at) * to + column) = x; };
            const Four a = read(0), b = read(1), c = read(2), d = read(3);
            const Four low_ab{a[0], b[0], a[1], b[1]}, high_ab{a[2], b[2], a[3], b[3]};
            const Four low_cd{c[0], d[0], c[1], d[1]}, high_cd{c[2], d[2], c[3], d[3]};
            write(0, Four{low_ab[0], low_ab[1], low_cd[0], low_cd[1]});
            write(1, Four{low_ab[2], low_ab[3], low_cd[2], low_cd[3]});
            write(2, Four{high_ab[0], high_ab[1], high_cd[0], high_cd[1]});
            write(3, Four{high_ab[2], high_ab[3], high_cd[2], high_cd[3]});
          }
        }
      }
    }
    for (Index at = wide; at < columns; ++at) {
      for (Index row = 0; row < high; ++row) out[row * to + at] = in[at * from + row];
    }
    for (Index row = high; row < rows; ++row) {
      for (Index at = 0; at < columns; ++at) out[row * to + at] = in[at * from + row];
    }
  }

  Runs<2> runs_;
  Runs<2>::Loop across_{};  // along which the source is adjacent, if that is not along the runs
};

}  // namespace leanlstm
