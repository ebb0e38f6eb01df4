// The operators that pick values by their places, or put values there.
#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/copying.h"
#include "graph/operators.h"

namespace leanlstm {
namespace {

Index row_with_id(Whole id, Index count, const std::string& label) {
  if (id < -count || id >= count) refuse("the id ", id, " is outside the ", count, " rows of ", label);
  return id + (id < 0) * count;
}

// Of the place that `depth` ids give on the axes from `first` on.
Index offset_of(const Tensor& x, Index first, const Whole* ids, Index depth) {
  Index offset = 0;
  for (Index at = 0; at < depth; ++at) offset += wrapped(ids[at], x.shape[first + at], "index") * x.strides[first + at];
  return offset;
}

// What dense `ids` pick on the axes from `first` on, if they are known and evenly spaced, as those of a slice are.
std::optional<Tensor> picked_view(const Planner& p, const Tensor& x, Index first, const Tensor& ids) {
  if (!p.is_known(ids) || !ids.size() || !x.size()) return std::nullopt;
  const Index depth = ids.shape.back();
  const Whole* id = p.data_of(ids);
  Tensor places = ids.without(ids.rank() - 1);
  const Index start = offset_of(x, first, id, depth);
  for (Index axis = 0; axis < places.rank(); ++axis) {
    places.strides[axis] = places.shape[axis] > 1 ? offset_of(x, first, id + ids.strides[axis], depth) - start : 0;
  }
  bool is_even = true;
  Runs<1>({&places}).each_value(
      [&](auto at) { is_even &= offset_of(x, first, id, depth) == start + at[0], id += depth; });
  if (!is_even) return std::nullopt;
  Tensor view = x;
  for (Index axis = 0; axis < depth; ++axis) view = view.without(first);
  view.shape.insert(view.shape.begin() + first, places.shape.begin(), places.shape.end());
  view.strides.insert(view.strides.begin() + first, places.strides.begin(), places.strides.end());
  view.start.bytes += start * bytes_of(x.type);
  checked_size(view.shape);
  return view;
}

// In place of each row of a table, its number, as one feature.
Tensors row_numbers(Planner& p, const Tensor& given, Index count) {
  const Tensor ids = p.dense(given), rows = p.make(Type::whole, ids.shape);
  p.emit(rows, [=, &label = p.node().label, size = ids.size(), from = ids.start, to = rows.start](const Frame& frame) {
    std::transform(frame.at<Whole>(from), frame.at<Whole>(from) + size, frame.at<Whole>(to),
                   [&](Whole id) { return row_with_id(id, count, label); });
  });
  return {rows.with_new(rows.rank())};
}

Tensors gather(Planner& p, const Tensors& in) {
  const Index axis = in[0].axis(p.value_of(in[2])), count = in[0].shape[axis];
  if (p.node().by_ids) return row_numbers(p, in[1], count);
  const Tensor ids = p.dense(in[1]);
  if (ids.rank() < kMostAxes) {
    if (const auto view = picked_view(p, in[0], axis, ids.with_new(ids.rank()))) return {*view};
  }
  if (const Shape order = in[0].memory_order();
      ids.rank() == 1 && !in[0].is_dense() && in[0].permuted(order).is_dense()) {
    const Whole moved = std::find(order.begin(), order.end(), axis) - order.begin();
    return {gather(p, {in[0].permuted(order), ids, p.known({}, {moved})})[0].permuted(inverse_of(order))};
  }
  const Tensor x = p.dense(in[0]);
  Shape shape = x.without(axis).shape;
  const Index outer = checked_size({shape.begin(), shape.begin() + axis});
  const Index bytes = checked_size({shape.begin() + axis, shape.end()}) * bytes_of(x.type);
  shape.insert(shape.begin() + axis, ids.shape.begin(), ids.shape.end());
  const Tensor picked = p.make(x.type, shape);
  p.emit(picked, [=, &label = p.node().label, picks = ids.size(), x = x.start, ids = ids.start,
                  to = picked.start](const Frame& frame) {
    const Whole* id = frame.at<Whole>(ids);
    const char* from = frame.at<char>(x);
    char* out = frame.at<char>(to);
    for (Index table = 0; table < outer; ++table) {
      for (Index at = 0; at < picks; ++at, out += bytes) {
        const char* row = from + (table * count + row_with_id(id[at], count, label)) * bytes;
        bytes == sizeof(float) ? std::memcpy(out, row, sizeof(float)) : std::memcpy(out, row, bytes);  // one is inlined
      }
    }
  });
  return {picked};
}

// Each id picks along the axis, at its own place on the other axes. With updates, those are put there.
Tensors along_axis(Planner& p, const Tensors& in) {
  const Tensor &x = in[0], &ids = in[1];
  const Index axis = x.axis(p.value_of(in[2])), count = x.shape[axis];
  const bool puts = in.size() > 3;
  bool fits = ids.rank() == x.rank() && (!puts || in[3].shape == ids.shape);
  for (Index at = 0; fits && at < x.rank(); ++at) fits = at == axis || ids.shape[at] <= x.shape[at];
  if (!fits) refuse("ids of shape ", ids.shape, " do not fit the shape ", x.shape, ", or their updates");
  const Tensor result = puts ? p.writable(x) : p.make(x.type, ids.shape), &values = puts ? in[3] : result;
  require_same_type(x, values);
  Tensor table = puts ? result : x;
  const Index stride = std::exchange(table.strides[axis], 0);
  table.shape = ids.shape;
  with_type(x.type, [&](auto zero) {
    using T = decltype(zero);
    p.emit(ids, [=, runs = Runs<3>({&ids, &table, &values}), ids = ids.start, table = table.start,
                 values = values.start](const Frame& frame) {
      runs.each_value([&](auto at) {
        T& entry = frame.at<T>(table)[at[1] + stride * wrapped(frame.at<Whole>(ids)[at[0]], count, "index")];
        T& value = frame.at<T>(values)[at[2]];
        puts ? entry = value : value = entry;
      });
    });
  });
  return {result};
}

// The last axis of `ids` has a place on the first axes of x. With updates, those are put there.
Tensors at_places(Planner& p, const Tensors& in) {
  const bool puts = in.size() > 2;
  const Tensor ids = p.dense(in[1]);
  const Index depth = ids.rank() ? ids.shape.back() : 0;
  if (depth < 1 || depth > in[0].rank()) refuse("ids of shape ", ids.shape, " do not fit the shape ", in[0].shape);
  Shape shape(ids.shape.begin(), ids.shape.end() - 1);
  const Index count = checked_size(shape);
  shape.insert(shape.end(), in[0].shape.begin() + depth, in[0].shape.end());
  if (puts) require_same_type(in[0], in[2]), require_shape(in[2], "its updates", shape);
  const Tensor table = puts ? p.writable(in[0]) : in[0];
  if (const auto view = picked_view(p, table, 0, ids); view && !(puts && view->overlaps_itself())) {
    if (puts) p.copy(in[2], *view);
    return {puts ? table : *view};
  }
  const Tensor values = puts ? p.dense(in[2]) : p.make(table.type, shape);
  Tensor entry = table;
  for (Index axis = 0; axis < depth; ++axis) entry = entry.without(0);
  const Tensor value{table.type, entry.shape, dense_strides(entry.shape), values.start};
  with_type(table.type, [&](auto zero) {
    using T = decltype(zero);
    p.emit(values, [=, copy = puts ? Copy(value, entry) : Copy(entry, value), size = value.size(),
                    ids = ids.start](const Frame& frame) {
      for (Index at = 0; at < count; ++at) {
        T *there = frame.at<T>(table.start) + offset_of(table, 0, frame.at<Whole>(ids) + at * depth, depth),
          *here = frame.at<T>(value.start) + at * size;
        puts ? copy(here, there) : copy(there, here);
      }
    });
  });
  return {puts ? table : values};
}

}  // namespace

Operators indexing_operators() {
  return {{"gather", "aik", gather},
          {"take_along", "aik", along_axis},
          {"put_along", "aika", along_axis},
          {"take_at", "ai", at_places},
          {"put_at", "aia", at_places}};
}

}  // namespace leanlstm
