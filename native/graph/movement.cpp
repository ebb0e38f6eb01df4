// The operators that work out shapes, and that move values.
#include <algorithm>
#include <numeric>

#include "graph/operators.h"

namespace leanlstm {
namespace {

Tensors shape(Planner& p, const Tensors& in) {
  return {p.known({in[0].rank()}, {in[0].shape.begin(), in[0].shape.end()})};
}
Tensors size(Planner& p, const Tensors& in) { return {p.known({}, {in[0].size()})}; }

Tensors reshape(Planner& p, const Tensors& in) {
  Shape shape = sizes_of(p, in[1]);
  for (Index axis = 0; axis < Index(shape.size()); ++axis) {
    if (shape[axis] == 0 && !in[2].is_given()) shape[axis] = in[0].shape[in[0].axis(axis)];
  }
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    if (!checked_size(shape)) refuse("an open size cannot be worked out beside an empty axis");
    *open = in[0].size() / checked_size(shape);
  }
  return {p.reshaped(in[0], shape)};
}

Tensors flatten(Planner& p, const Tensors& in) {
  const Whole given = p.value_of(in[1]);
  const auto& shape = in[0].shape;
  const auto edge = shape.begin() + (given == in[0].rank() ? given : in[0].axis(given));
  return {p.reshaped(in[0], {checked_size({shape.begin(), edge}), checked_size({edge, shape.end()})})};
}

Tensors squeeze(Planner& p, const Tensors& in) {
  Tensor x = in[0];
  const auto chosen = chosen_axes(in[1].is_given() ? p.values_of(in[1]) : std::vector<Whole>(), x.rank());
  for (Index axis = x.rank() - 1; axis >= 0; --axis) {
    if (chosen[axis] && x.shape[axis] != 1) refuse("the axis ", axis, " of ", in[0].shape, " cannot be squeezed");
    if (in[1].is_given() ? chosen[axis] : x.shape[axis] == 1) x = x.without(axis);
  }
  return {x};
}

Tensors unsqueeze(Planner& p, const Tensors& in) {
  Tensor x = in[0];
  const auto listed = p.values_of(in[1]);
  const auto chosen = chosen_axes(listed, x.rank() + listed.size());
  for (Index axis = 0; axis < Index(chosen.size()); ++axis) {
    if (chosen[axis]) x = x.with_new(axis);
  }
  return {x};
}

Tensors transpose(Planner& p, const Tensors& in) {
  Shape order(in[0].rank());
  std::iota(order.rbegin(), order.rend(), 0);
  const Shape wanted = in[1].is_given() ? sizes_of(p, in[1]) : order;
  if (!std::is_permutation(order.begin(), order.end(), wanted.begin(), wanted.end())) {
    refuse(wanted, " is no order of the axes of ", in[0].shape);
  }
  return {in[0].permuted(wanted)};
}

Tensors expand(Planner& p, const Tensors& in) {
  return {in[0].broadcast(common_shape(in[0].shape, sizes_of(p, in[1])))};
}

Tensors slice(Planner& p, const Tensors& in) {
  Tensor x = in[0];
  const auto starts = p.values_of(in[1]), ends = p.values_of(in[2]);
  std::vector<Whole> axes(starts.size()), steps(starts.size(), 1);
  std::iota(axes.begin(), axes.end(), 0);
  if (in[3].is_given()) axes = p.values_of(in[3]);
  if (in[4].is_given()) steps = p.values_of(in[4]);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    refuse("its starts, ends, axes and steps differ in number");
  }
  chosen_axes(axes, x.rank());
  for (std::size_t at = 0; at < axes.size(); ++at) {
    const Index axis = x.axis(axes[at]), size = x.shape[axis];
    const Index step = std::clamp<Whole>(steps[at], -kMostValues, kMostValues), back = step < 0;
    if (step == 0) refuse("it has a step of 0");
    if (size == 0) continue;
    const Index first = std::clamp<Whole>(starts[at] + (starts[at] < 0) * size, 0, size - back);
    const Index end = std::clamp<Whole>(ends[at] + (ends[at] < 0) * size, -back, size - back);
    x = x.sliced(axis, first, ceil_div(std::max<Index>(back ? first - end : end - first, 0), std::abs(step)), step);
  }
  return {x};
}

Tensors split(Planner& p, const Tensors& in) {
  const Index axis = in[0].axis(p.value_of(in[1])), size = in[0].shape[axis], count = p.node().outputs.size();
  Shape sizes(count, ceil_div(size, count));
  sizes.back() = size - (count - 1) * sizes[0];
  if (in[2].is_given()) sizes = sizes_of(p, in[2]);
  if (Index(sizes.size()) != count || std::accumulate(sizes.begin(), sizes.end(), Index{}) != size ||
      *std::min_element(sizes.begin(), sizes.end()) < 0) {
    refuse("a size of ", size, " cannot be split into ", count, " pieces of ", sizes);
  }
  Tensors pieces;
  for (Index at = 0, first = 0; at < count; first += sizes[at++])
    pieces.push_back(in[0].sliced(axis, first, sizes[at]));
  return pieces;
}

Tensors concatenate(Planner& p, const Tensors& in) {
  const Index axis = in[1].axis(p.value_of(in[0]));
  Shape shape = in[1].shape;
  for (auto each = in.begin() + 2; each != in.end(); ++each) {
    require_same_type(in[1], *each);
    if (each->rank() != in[1].rank() || each->without(axis).shape != in[1].without(axis).shape) {
      refuse("the shapes ", in[1].shape, " and ", each->shape, " cannot be joined along the axis ", axis);
    }
    shape[axis] += each->shape[axis];
  }
  if (in.size() == 2) return {in[1]};
  const Tensor joined = p.make_like(in[1].type, shape, *std::max_element(in.begin() + 1, in.end(), is_older));
  for (Index at = 1, first = 0; at < Index(in.size()); first += in[at++].shape[axis]) {
    p.copy(in[at], joined.sliced(axis, first, in[at].shape[axis]));
  }
  return {joined};
}

enum class Border { constant, reflect, edge };

template <Border border>
Tensors pad(Planner& p, const Tensors& in) {
  Tensor x = in[0];
  Shape pads = sizes_of(p, in[1]), shape;
  const Index rank = x.rank();
  if (Index(pads.size()) != 2 * rank) refuse("the pads ", pads, " are not two for each axis of ", x.shape);
  for (Index axis = 0; axis < rank; ++axis) {
    Index &before = pads[axis], &after = pads[rank + axis];
    const Index first = std::max<Index>(-before, 0), kept = x.shape[axis] - first + std::min<Index>(after, 0);
    before = std::max<Index>(before, 0), after = std::max<Index>(after, 0);
    const Index most = std::max(before, after);
    if (kept < (border == Border::constant || !most ? 0 : border == Border::edge ? 1 : most + 1)) {
      refuse("the axis ", axis, " of ", in[0].shape, " is too short for its padding");
    }
    x = x.sliced(axis, first, kept);
    shape.push_back(before + kept + after);
  }
  if (shape == x.shape) return {x};
  const Tensor padded = p.make_like(x.type, shape, x);
  Tensor filled = padded;
  for (Index axis = 0; axis < rank; ++axis) filled = filled.sliced(axis, pads[axis], x.shape[axis]);
  p.copy(x, filled);
  // Axis by axis, the part that is filled grows to the whole.
  for (Index axis = 0; axis < rank; ++axis) {
    const Index before = pads[axis], kept = x.shape[axis], after = pads[rank + axis];
    filled.shape[axis] = shape[axis];
    filled.start.bytes = 0;
    for (Index later = axis + 1; later < rank && filled.size(); ++later) {
      filled.start.bytes += pads[later] * padded.strides[later] * bytes_of(x.type);
    }
    const Tensor low = filled.sliced(axis, 0, before), high = filled.sliced(axis, before + kept, after);
    if constexpr (border == Border::constant) {
      const Tensor value = in[2].is_given() ? p.reshaped(in[2], {}) : p.zero(x.type);
      require_same_type(x, value);
      p.copy(value, low), p.copy(value, high);
    } else if constexpr (border == Border::edge) {
      p.copy(filled.sliced(axis, before, 1), low), p.copy(filled.sliced(axis, before + kept - 1, 1), high);
    } else {
      p.copy(filled.sliced(axis, 2 * before, before, -1), low);
      p.copy(filled.sliced(axis, before + kept - 2, after, -1), high);
    }
  }
  return {padded};
}

// (rows, steps, features) to (rows, windows, size, features). The windows overlap in memory.
Tensors windows(Planner& p, const Tensors& in) {
  const Tensor& x = in[0];
  const Shape given = sizes_of(p, in[1]);
  if (given.size() != 3 || *std::min_element(given.begin(), given.end()) < 1) refuse("its window cannot be ", given);
  const Index size = given[0], stride = given[1], dilation = given[2], span = (size - 1) * dilation + 1;
  if (x.rank() != 3 || x.shape[1] < span) refuse("a window of ", span, " steps does not fit the shape ", x.shape);
  const Tensor starts = x.sliced(1, 0, (x.shape[1] - span) / stride + 1, stride);
  Tensor view = starts.with_new(2);
  view.shape[2] = size;
  view.strides[2] = size > 1 ? x.strides[1] * dilation : 0;
  checked_size(view.shape);
  return {view};
}

Tensors count_to(Planner& p, const Tensors& in) {
  const Tensor counted = p.make(Type::whole, {std::max<Whole>(p.value_of(in[0]), 0)});
  p.emit(counted, [count = counted.size(), to = counted.start](const Frame& frame) {
    std::iota(frame.at<Whole>(to), frame.at<Whole>(to) + count, Whole{});
  });
  return {counted};
}

}  // namespace

Operators movement_operators() {
  return {{"shape", "s", shape},
          {"size", "s", size},
          {"reshape", "akK", reshape},
          {"flatten", "ak", flatten},
          {"squeeze", "aK", squeeze},
          {"unsqueeze", "ak", unsqueeze},
          {"transpose", "aK", transpose},
          {"expand", "ak", expand},
          {"slice", "akkKK", slice},
          {"split", "akK", split, 0},
          {"concatenate", "ka*", concatenate},
          {"pad", "akA", pad<Border::constant>},
          {"pad_reflect", "ak", pad<Border::reflect>},
          {"pad_edge", "ak", pad<Border::edge>},
          {"windows", "ak", windows},
          {"count_to", "k", count_to}};
}

}  // namespace leanlstm
