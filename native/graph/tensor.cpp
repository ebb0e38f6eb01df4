#include "graph/tensor.h"

#include <algorithm>
#include <numeric>

namespace leanlstm {

Index checked_size(const Shape& shape) {
  if (Index(shape.size()) > kMostAxes) refuse("a tensor would have more than ", kMostAxes, " axes, which is the limit");
  Index size = 1, bound = 1;
  for (const Index count : shape) {
    if (count < 0) refuse("a tensor cannot have the shape ", shape);
    if (count > kMostValues || (bound *= std::max<Index>(count, 1)) > kMostValues) {
      refuse("a tensor of shape ", shape, " has more than 2^31 values, which is the limit");
    }
    size *= count;
  }
  return size;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  for (Index axis = Index(shape.size()) - 1, stride = 1; axis >= 0; stride *= shape[axis--]) strides[axis] = stride;
  return strides;
}

Index wrapped(Index given, Index count, const char* what) {
  if (given < -count || given >= count) refuse("the ", what, " ", given, " is outside the ", count, " that there are");
  return given < 0 ? given + count : given;
}

Shape inverse_of(const Shape& order) {
  Shape back(order.size());
  for (std::size_t axis = 0; axis < order.size(); ++axis) back[order[axis]] = axis;
  return back;
}

Shape common_shape(const Shape& first, const Shape& second) {
  if (first.size() < second.size()) return common_shape(second, first);
  Shape common = first;
  auto own = common.end() - second.size();
  for (const Index count : second) {
    if (*own != count && *own != 1 && count != 1) refuse("the shapes ", first, " and ", second, " do not broadcast");
    if (count != 1) *own = count;
    ++own;
  }
  checked_size(common);
  return common;
}

bool Tensor::is_dense() const {
  for (Index axis = rank() - 1, expected = 1; axis >= 0; expected *= shape[axis--]) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
  }
  return true;
}

Shape Tensor::memory_order() const {
  Shape order(rank());
  std::iota(order.begin(), order.end(), 0);
  const auto reach = [&](Index axis) { return strides[axis] && shape[axis] > 1 ? std::abs(strides[axis]) : INT64_MAX; };
  std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return reach(a) > reach(b); });
  return order;
}

bool Tensor::overlaps_itself() const {
  const Tensor sorted = permuted(memory_order());
  for (Index axis = sorted.rank() - 1, extent = 1; axis >= 0; --axis) {
    if (sorted.shape[axis] > 1 && std::abs(sorted.strides[axis]) < extent) return true;
    extent += (sorted.shape[axis] - 1) * std::abs(sorted.strides[axis]);
  }
  return false;
}

Index Tensor::axis(Index given) const { return wrapped(given, rank(), "axis"); }

Tensor Tensor::permuted(const Shape& order) const {
  Tensor view = *this;
  for (Index axis = 0; axis < rank(); ++axis) {
    view.shape[axis] = shape[order[axis]];
    view.strides[axis] = strides[order[axis]];
  }
  return view;
}

Tensor Tensor::moved(Index from, Index to) const {
  Shape order(rank());
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permuted(order);
}

Tensor Tensor::sliced(Index axis, Index first, Index count, Index step) const {
  Tensor view = *this;
  view.shape[axis] = count;
  if (view.size()) view.start.bytes += first * strides[axis] * bytes_of(type);
  if (count > 1) view.strides[axis] *= step;
  return view;
}

Tensor Tensor::without(Index axis) const {
  Tensor view = *this;
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

Tensor Tensor::with_new(Index axis) const {
  Tensor view = *this;
  view.shape.insert(view.shape.begin() + axis, 1);
  view.strides.insert(view.strides.begin() + axis, 0);
  checked_size(view.shape);
  return view;
}

Tensor Tensor::broadcast(const Shape& wanted) const {
  Tensor view = *this;
  while (view.shape.size() < wanted.size()) view = view.with_new(0);
  for (Index axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] != wanted[axis]) view.strides[axis] = 0;
  }
  view.shape = wanted;
  return view;
}

}  // namespace leanlstm
