// The operators that work along an axis: sums, the largest values, softmax, and products of two activations.
#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr Index kMostAddedInTurn = 4096;  // the rounding of more would add up

enum class Reduction { sum, mean, largest, product };

// The axes stay, with a size of 1.
template <Reduction reduction>
Tensors reduce(Planner& p, const Tensors& in) {
  Tensor x = in[0];
  const auto chosen = in[1].is_given() ? chosen_axes(p.values_of(in[1]), x.rank()) : std::vector<bool>(x.rank(), true);
  Shape shape = x.shape;
  Tensor leading = x;  // those axes first, while x gets them last
  Index count = 1;
  for (Index axis = 0, moved = 0; axis < x.rank(); ++axis) {
    if (!chosen[axis]) continue;
    count *= std::exchange(shape[axis], 1);
    leading = leading.moved(axis, moved);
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
    return {out};
  }
  const float divisor = reduction == Reduction::mean ? count : 1;
  if (!x.is_dense() && leading.is_dense() && 0 < count && count <= kMostAddedInTurn) {  // as in pooling over steps
    p.emit(out, [=, kernel = p.kernels.elementwise, pool = p.kernels.pool_rows, size = out.size(), from = x.start,
                 to = out.start](const Frame& frame) {
      const auto op = reduction == Reduction::largest ? Elementwise::maximum : Elementwise::add;
      float* own = frame.at<float>(to);
      pool(op, {frame.at<float>(from), count, size}, size, own);
      kernel(Elementwise::divide, {own, 1}, {&divisor, 0}, size, own);
    });
    return {out};
  }
  x = p.dense(x);
  const auto kernel = reduction == Reduction::largest ? p.kernels.largest : p.kernels.sum;
  p.emit(out, [=, rows = out.size(), from = x.start, to = out.start](const Frame& frame) {
    for (Index row = 0; row < rows; ++row) {
      frame.at<float>(to)[row] = kernel(frame.at<float>(from) + row * count, count) / divisor;
    }
  });
  return {out};
}

Tensors softmax(Planner& p, const Tensors& in) {
  const Index axis = in[0].axis(p.value_of(in[1])), last = in[0].rank() - 1, count = in[0].shape[axis];
  const Tensor x = p.dense(in[0].moved(axis, last)), out = p.make(Type::real, x.shape);
  p.emit(out, [=, &kernels = p.kernels, size = x.size(), from = x.start, to = out.start](const Frame& frame) {
    for (Index first = 0; first < size; first += count) {
      const float *row = frame.at<float>(from) + first, peak = kernels.largest(row, count);
      float* own = frame.at<float>(to) + first;
      kernels.elementwise(Elementwise::subtract, {row, 1}, {&peak, 0}, count, own);
      kernels.elementwise(Elementwise::exp, {own, 1}, {own, 1}, count, own);
      const float sum = kernels.sum(own, count);
      kernels.elementwise(Elementwise::divide, {own, 1}, {&sum, 0}, count, own);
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
  // Dot products, where the columns of b lie in memory as rows do; otherwise sums of its rows.
  const bool by_columns = b.strides.end()[-2] == 1 && (columns == 1 || b.strides.back() != 1);
  if (!a.has_adjacent_features()) a = p.dense(a);
  if (!by_columns && !b.has_adjacent_features()) b = p.dense(b);
  const Index stride = by_columns ? b.strides.back() : b.strides.end()[-2];

  Shape shape = common_shape({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  shape.push_back(rows);
  const Tensor a_rows = a.without(a.rank() - 1).broadcast(shape);
  const Tensor b_rows = b.without(b.rank() - 1).without(b.rank() - 2).with_new(b.rank() - 2).broadcast(shape);
  shape.push_back(columns);
  Tensor out = p.make(Type::real, shape);
  const Tensor out_rows = out.without(out.rank() - 1);
  const auto kernel = by_columns ? p.kernels.dot_rows : p.kernels.sum_rows;
  if (!terms) p.copy(p.zero(Type::real), out);
  p.emit(terms ? out : a, [=, runs = Runs<3>({&a_rows, &b_rows, &out_rows}), a = a.start, b = b.start,
                           to = out.start](const Frame& frame) {
    runs.each_value([&](auto at) {
      kernel(frame.at<float>(a) + at[0], {frame.at<float>(b) + at[1], terms, stride}, columns,
             frame.at<float>(to) + at[2]);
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
          {"product", "iK", reduce<Reduction::product>},
          {"softmax", "fk", softmax},
          {"top_k", "akkk", top_k, 2},
          {"matmul", "ff", matmul}};
}

}  // namespace leanlstm
