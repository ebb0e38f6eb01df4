// A value of a graph, as a plan knows it: a view of some buffer. Most operators that only move data just make a view.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "loader/array.h"

namespace leanlstm {

constexpr Index kMostAxes = 8;
constexpr Index kMostValues = Index(1) << 31;  // of one tensor, with empty axes counted as 1

using Shape = std::vector<Index>;
using Whole = std::int64_t;

// Integers of every size and flags are all held as `Whole`.
enum class Type { real, whole };

constexpr Index bytes_of(Type type) { return type == Type::real ? sizeof(float) : sizeof(Whole); }

// Refuses a shape beyond the limits.
Index checked_size(const Shape& shape);
Shape dense_strides(const Shape& shape);

struct Address {
  Index buffer = -1, bytes = 0;
};

// Strides are in values, and may be zero or negative.
struct Tensor {
  Type type = Type::real;
  Shape shape, strides;
  Address start;

  bool is_given() const { return start.buffer >= 0; }
  Index rank() const { return shape.size(); }
  Index size() const { return checked_size(shape); }
  bool is_dense() const;
  // Its axes from the one with the longest stride to the one with the shortest. Those that repeat values come first.
  Shape memory_order() const;
  // Whether two of its places may be one in memory.
  bool overlaps_itself() const;
  bool has_adjacent_features() const { return shape.back() <= 1 || strides.back() == 1; }

  // An axis that may count from the end, checked.
  Index axis(Index given) const;
  Tensor permuted(const Shape& order) const;
  Tensor moved(Index from, Index to) const;
  Tensor sliced(Index axis, Index first, Index count, Index step = 1) const;
  Tensor without(Index axis) const;
  Tensor with_new(Index axis) const;
  Tensor broadcast(const Shape& wanted) const;
};

// The place of `given` among `count` things. It may count from the end.
Index wrapped(Index given, Index count, const char* what);
// The order of axes that undoes this one.
Shape inverse_of(const Shape& order);
Shape common_shape(const Shape& first, const Shape& second);

// Walks N tensors of one shape together, in as few and as long runs as their strides allow.
template <int N>
class Runs {
 public:
  using Offsets = std::array<Index, N>;

  struct Loop {
    Index count;
    Offsets strides;
  };

  Index length = 1;
  Offsets steps{};  // within a run

  explicit Runs(const std::array<const Tensor*, N>& tensors) {
    const Shape& shape = tensors[0]->shape;
    for (Index axis = 0; axis < Index(shape.size()); ++axis) {
      if (shape[axis] == 1) continue;
      Offsets strides;
      bool joins = length != 1;
      for (int n = 0; n < N; ++n) {
        strides[n] = tensors[n]->strides[axis];
        joins &= steps[n] == strides[n] * shape[axis];
      }
      if (!joins && length != 1) outer_.push_back({length, steps});
      length = joins ? length * shape[axis] : shape[axis];
      steps = strides;
    }
  }

  // Calls `visit` with the offsets at which each run starts.
  template <class Visit>
  void each(const Visit& visit) const {
    outer_.empty() ? visit(Offsets{}) : walk(0, Offsets{}, visit);
  }

  // The same for every single value.
  template <class Visit>
  void each_value(const Visit& visit) const {
    each([&](Offsets at) {
      for (Index left = length; left--; advance(at, steps)) visit(at);
    });
  }

  // The values from `first` to `end`, as visit(the first of some, their offsets, those from row to row, rows, count).
  template <class Visit>
  void each_grid(Index first, Index end, const Visit& visit) const {
    while (first < end) {
      Offsets at{}, apart{};
      Index run = first < length ? 0 : first / length, rows = 1;
      const Index column = first - run * length, count = std::min(length - column, end - first);
      for (int n = 0; n < N; ++n) at[n] = column * steps[n];
      for (auto loop = outer_.rbegin(); loop != outer_.rend(); ++loop) {
        const Index further = run < loop->count ? 0 : run / loop->count, own = run - further * loop->count;
        if (loop == outer_.rbegin() && count == length) {
          rows = std::min(loop->count - own, (end - first) / length), apart = loop->strides;
        }
        for (int n = 0; n < N; ++n) at[n] += own * loop->strides[n];
        run = further;
      }
      visit(first, at, apart, rows, count);
      first += rows * count;
    }
  }

  // Leaves the innermost such loop around the runs to the caller. It has a count of 0 if there is none.
  template <class Wanted>
  Loop take(const Wanted& wanted) {
    const auto found = std::find_if(outer_.rbegin(), outer_.rend(), wanted);
    if (found == outer_.rend()) return {};
    const Loop loop = *found;
    outer_.erase(std::next(found).base());
    return loop;
  }

 private:
  static void advance(Offsets& at, const Offsets& strides) {
    for (int n = 0; n < N; ++n) at[n] += strides[n];
  }

  template <class Visit>
  void walk(std::size_t depth, Offsets at, const Visit& visit) const {
    for (Index left = outer_[depth].count; left--; advance(at, outer_[depth].strides)) {
      depth + 1 == outer_.size() ? visit(at) : walk(depth + 1, at, visit);
    }
  }

  std::vector<Loop> outer_;
};

// Calls `visit` with a zero of the C++ type that holds `type`.
template <class Visit>
void with_type(Type type, const Visit& visit) {
  type == Type::real ? visit(float{}) : visit(Whole{});
}

}  // namespace leanlstm
