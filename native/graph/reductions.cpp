// The operators that work along an axis: sums, the largest values, softmax, and products of two activations.
#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr Index kMostAddedInTurn = 4096;  // the rounding of more would add up

enum class Reduction { sum, mean, largest, product };

// Of a tensor whose axes are in the order of its memory. The chosen ones stay, with a size of 1.
template <Reduction reduction>
Tensor reduced(Planner& p, Tensor x, const std::vector<bool>& chosen) {
  Shape shape = x.shape;
  Index count = 1, inner = 1;  // of the values that lie between two of one sum
  bool is_one_block = x.is_dense();
  for (Index axis = 0, moved = 0; axis < x.rank(); ++axis) {
    if (!chosen[axis]) inner *= count > 1 ? shape[axis] : 1;
    if (!chosen[axis]) continue;
    is_one_block &= inner == 1 || shape[axis] == 1;
    count *= std::exchange(shape[axis], 1);
    x = x.moved(axis - moved++, x.rank() - 1);
  }
  if (count == 0 && reduction != Reduction::sum && reduction != Reduction::product) refuse("it reduces an empty axis");
  const Tensor out = p.make(x.type, shape);
  if (x.type == Type::whole) {
    p.emit(out, [=, rows = out.size(), from = p.dense(x).start, to = out.start](const Frame& frame) {
      const Whole* row = frame.at<Whole>(from);
      for (Index at = 0; at < rows; ++at, row += count) {
        std::uint64_t total = reduction == Reduction::product;  // it wraps around
        for (Index each = 0; each < count; ++each)
          total = reduction == Reduction::sum ? total + row[each] : total * row[each];
        frame.at<Whole>(to)[at] = reduction == Reduction::largest ? *std::max_element(row, row + count) : total;
      }
    });
    return out;
  }
  if (reduction == Reduction::product) {
    p.emit(out, [=, rows = out.size(), from = p.dense(x).start, to = out.start](const Frame& frame) {
      for (Index row = 0; row < rows; ++row) {
        const float* own = frame.at<float>(from) + row * count;
        frame.at<float>(to)[row] = std::accumulate(own, own + count, 1.0, std::multiplies<double>());
      }
    });
    return out;
  }
  const float divisor = reduction == Reduction::mean ? count : 1;
  if (is_one_block && inner > 1 && count <= kMostAddedInTurn) {  // as in pooling over steps
    p.emit(out, [=, &kernels = p.kernels, size = out.size(), from = x.start, to = out.start](const Frame& frame) {
      const auto op = reduction == Reduction::largest ? Elementwise::maximum : Elementwise::add;
      float* own = frame.at<float>(to);
      for (Index at = 0; at < size; at += inner) {
        kernels.pool_rows(op, {frame.at<float>(from) + at * count, count, inner}, inner, own + at);
      }
      if (divisor != 1) kernels.elementwise(Elementwise::divide, {own, 1}, {&divisor, 0}, 1, size, own);
    });
    return out;
  }
  x = p.dense(x);
  const auto kernel = reduction == Reduction::largest ? p.kernels.largest : p.kernels.sum;
  p.emit(out, [=, rows = out.size(), from = x.start, to = out.start](const Frame& frame) {
    for (Index row = 0; row < rows; ++row) {
      frame.at<float>(to)[row] = kernel(frame.at<float>(from) + row * count, count) / divisor;
    }
  });
  return out;
}

template <Reduction reduction>
Tensors reduce(Planner& p, const Tensors& in) {
  const Index rank = in[0].rank();
  const auto given = in[1].is_given() ? chosen_axes(p.values_of(in[1]), rank) : std::vector<bool>(rank, true);
  const Shape order = in[0].memory_order();
  std::vector<bool> chosen(rank);
  for (Index axis = 0; axis < rank; ++axis) chosen[axis] = given[order[axis]];
  return {reduced<reduction>(p, in[0].permuted(order), chosen).permuted(inverse_of(order))};
}

// In float64, as a long sum in turn would lose digits.
Tensors running_sum(Planner& p, const Tensors& in) {
  const Index axis = in[0].axis(p.value_of(in[1])), last = in[0].rank() - 1, count = in[0].shape[axis];
  const Tensor x = p.dense(in[0].moved(axis, last)), out = p.make(x.type, x.shape);
  with_type(x.type, [&](auto zero) {
    using T = decltype(zero);
    p.emit(out, [=, size = x.size(), from = x.start, to = out.start](const Frame& frame) {
      const T* values = frame.at<T>(from);
      T* sums = frame.at<T>(to);
      for (Index first = 0; first < size; first += count) {
        std::conditional_t<std::is_same_v<T, float>, double, std::uint64_t> total = 0;
        for (Index at = first; at < first + count; ++at) sums[at] = total += values[at];
      }
    });
  });
  return {out.moved(last, axis)};
}

// Along the first axis of a dense x, with a row in each lane.
Tensor softmax_of_columns(Planner& p, const Tensor& x) {
  const Index count = x.shape[0], width = x.size() / count;
  const Tensor out = p.make(Type::real, x.shape), pooled = p.make(Type::real, {width});
  p.emit(out, [=, &kernels = p.kernels, from = x.start, to = out.start, pooled = pooled.start](const Frame& frame) {
    float *own = frame.at<float>(to), *each = frame.at<float>(pooled);
    kernels.pool_rows(Elementwise::maximum, {frame.at<float>(from), count, width}, width, each);
    kernels.elementwise(Elementwise::subtract, {frame.at<float>(from), 1, width}, {each, 1}, count, width, own);
    kernels.elementwise(Elementwise::exp, {own, 1}, {own, 1}, 1, count * width, own);
    kernels.pool_rows(Elementwise::add, {own, count, width}, width, each);
    kernels.elementwise(Elementwise::divide, {own, 1, width}, {each, 1}, count, width, own);
  });
  return out;
}

Tensors softmax(Planner& p, const Tensors& in) {
  constexpr Index kShortRow = 32, kManyRows = 8;
  const Index axis = in[0].axis(p.value_of(in[1])), last = in[0].rank() - 1, count = in[0].shape[axis];
  if (0 < count && count < kShortRow && in[0].size() >= kManyRows * count) {
    return {softmax_of_columns(p, p.dense(in[0].moved(axis, 0))).moved(0, axis)};
  }
  const Tensor x = p.dense(in[0].moved(axis, last)), out = p.make(Type::real, x.shape);
  p.emit(out, [=, &kernels = p.kernels, size = x.size(), from = x.start, to = out.start](const Frame& frame) {
    for (Index first = 0; first < size; first += count) {
      const float *row = frame.at<float>(from) + first, peak = kernels.largest(row, count);
      float* own = frame.at<float>(to) + first;
      kernels.elementwise(Elementwise::subtract, {row, 1}, {&peak, 0}, 1, count, own);
      kernels.elementwise(Elementwise::exp, {own, 1}, {own, 1}, 1, count, own);
      const float sum = kernels.sum(own, count);
      kernels.elementwise(Elementwise::divide, {own, 1}, {&sum, 0}, 1, count, own);
    }
  });
  return {out.moved(last, axis)};
}

// In order, and with their places. Of equal values the first comes first, and a NaN counts as the largest.
Tensors top_k(Planner& p, const Tensors& in) {
  const Index axis = in[0].axis(p.value_of(in[2])), last = in[0].rank() - 1, count = in[0].shape[axis];
  const Index wanted = p.value_of(in[1]);
  const bool largest = p.value_of(in[3]);
  if (wanted < 0 || wanted > count) refuse("it picks ", wanted, " of ", count, " values");
  const Tensor x = p.dense(in[0].moved(axis, last));
  const Shape shape = x.sliced(last, 0, wanted).shape;
  const Tensor values = p.make(x.type, shape), places = p.make(Type::whole, shape),
               order = p.make(Type::whole, {count});
  with_type(x.type, [&](auto zero) {
    using T = decltype(zero);
    p.emit(values, [=, size = values.size(), x = x.start, values = values.start, places = places.start,
                    order = order.start](const Frame& frame) {
      const T* row = frame.at<T>(x);
      Whole* sorted = frame.at<Whole>(order);
      const auto above = [&](Whole a, Whole b) { return row[b] == row[b] && !(row[a] <= row[b]); };
      for (Index first = 0; first < size; first += wanted, row += count) {
        std::iota(sorted, sorted + count, 0);
        std::partial_sort(sorted, sorted + wanted, sorted + count, [&](Whole a, Whole b) {
          return above(a, b) ? largest : above(b, a) ? !largest : a < b;
        });
        for (Index at = 0; at < wanted; ++at) {
          frame.at<T>(values)[first + at] = row[frame.at<Whole>(places)[first + at] = sorted[at]];
        }
      }
    });
  });
  return {values.moved(last, axis), places.moved(last, axis)};
}

Tensors matmul(Planner& p, const Tensors& in) {
  if (!in[0].rank() || !in[1].rank()) refuse("it multiplies a scalar as a matrix");
  Tensor a = in[0].rank() == 1 ? in[0].with_new(0) : in[0], b = in[1].rank() == 1 ? in[1].with_new(1) : in[1];
  const Index rows = a.shape.end()[-2], terms = a.shape.back(), columns = b.shape.back();
  if (b.shape.end()[-2] != terms) refuse("the shapes ", in[0].shape, " and ", in[1].shape, " cannot be multiplied");
  // Dot products, where the columns of b lie in memory as rows do, and a has too few rows to pay for turning it.
  const bool by_columns = b.strides.end()[-2] == 1 && (columns == 1 || (b.strides.back() != 1 && rows < 4));
  if (!a.has_adjacent_features()) a = p.dense(a);
  if (!by_columns && !b.has_adjacent_features()) b = p.dense(b);
  const Index stride = by_columns ? b.strides.back() : b.strides.end()[-2], apart = a.strides.end()[-2];

  const auto stack_of = [](const Tensor& x) { return x.without(x.rank() - 1).without(x.rank() - 2); };
  Shape shape = common_shape(stack_of(a).shape, stack_of(b).shape);
  const Tensor firsts = stack_of(a).broadcast(shape), seconds = stack_of(b).broadcast(shape);
  shape.insert(shape.end(), {rows, columns});
  Tensor out = p.make(Type::real, shape);
  const Tensor results = stack_of(out);
  if (!terms) p.copy(p.zero(Type::real), out);
  p.emit(terms ? out : a, [=, &kernels = p.kernels, runs = Runs<3>({&firsts, &seconds, &results}), a = a.start,
                           b = b.start, to = out.start](const Frame& frame) {
    runs.each_value([&](auto at) {
      const RowMajor first{frame.at<float>(a) + at[0], terms, apart}, second{frame.at<float>(b) + at[1], terms, stride};
      float* own = frame.at<float>(to) + at[2];
      if (!by_columns) return kernels.multiply_plain(first, rows, second, columns, own);
      for (Index row = 0; row < rows; ++row)
        kernels.dot_rows(first.values + row * apart, second, columns, own + row * columns);
    });
  });
  if (in[0].rank() == 1) out = out.without(out.rank() - 2);
  return {in[1].rank() == 1 ? out.without(out.rank() - 1) : out};
}

}  // namespace

Operators reduction_operators() {
  return {{"sum", "aK", reduce<Reduction::sum>},
          {"mean", "fK", reduce<Reduction::mean>},
          {"largest", "aK", reduce<Reduction::largest>},
          {"product", "aK", reduce<Reduction::product>},
          {"running_sum", "ak", running_sum},
          {"softmax", "fk", softmax},
          {"top_k", "akkk", top_k, 2},
          {"matmul", "ff", matmul}};
}

}  // namespace leanlstm
