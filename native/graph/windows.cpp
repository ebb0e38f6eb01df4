// The operators that slide a window along one or two axes of (images, ..., channels).
#include "executor/planes.h"
#include "executor/winograd.h"
#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr Index kMostTaps = 1 << 20;
constexpr Index kFinishedValues = 4096;  // that go to the epilogue at a time

// `shape` is that of the result, but for its channels.
struct Planned {
  Windows windows;
  Tensor x;
  Shape shape;
};

// The inputs are x, which is taken as it lies; each axis's size, stride and dilation; and the pads before each axis and
// then after each.
Planned planned(Planner& p, const Tensor& x, const Tensors& in, Index groups) {
  const Shape given = sizes_of(p, in[1]), pads = sizes_of(p, in[2]);
  const Index axes = in[0].rank() - 2;
  if (axes < 1 || axes > 2 || Index(given.size()) != 3 * axes || Index(pads.size()) != 2 * axes ||
      *std::min_element(given.begin(), given.end()) < 1 || given[0] * (axes > 1 ? given[3] : 1) > kMostTaps) {
    refuse("a window of ", given, " with the pads ", pads, " does not go with the shape ", in[0].shape);
  }
  Planned result{{x.shape[0], x.strides[0], x.shape.back(), {}, {}}, x, x.shape};
  for (Index axis = 0; axis < axes; ++axis) {
    Sweep& sweep = axis + 1 == axes ? result.windows.across : result.windows.down;
    sweep = {x.shape[axis + 1],   x.strides[axis + 1], given[3 * axis],
             given[3 * axis + 1], given[3 * axis + 2], pads[axis]};
    const Index span = (sweep.size - 1) * sweep.dilation + 1, padded = sweep.length + pads[axis] + pads[axes + axis];
    if (padded < span) refuse("a window of ", span, " steps does not fit the shape ", x.shape);
    result.shape[axis + 1] = sweep.count = (padded - span) / sweep.step + 1;
  }
  result.windows.channels /= groups;
  result.windows.group_stride = x.strides.back() * result.windows.channels;
  return result;
}

// `weights` gives what a PlaneConvolution runs with, in a frame.
template <class Weights>
Tensor in_planes(Planner& p, Planned planned, Index groups, Index outputs, const Weights& weights) {
  const auto& [windows, x, given] = planned;
  Shape shape(given.begin(), given.end() - 1);
  shape.insert(shape.begin() + 1, outputs);
  const Tensor y = p.make(Type::real, shape);
  p.emit_layer(y, [=, layer = PlaneConvolution(p.kernels, p.threads, windows, x.strides.back(), groups, outputs),
                   x = x.start](const Frame& frame, float* out, const Epilogue& epilogue) {
    layer.run(weights(frame), frame.at<float>(x), out, *frame.workspace, epilogue);
  });
  return y.moved(1, y.rank() - 1);
}

Tensors convolve(Planner& p, const Tensors& in) {
  const Affine& affine = part_as<Affine>(p);
  const Index groups = affine.group_count();
  const Planned as_given = planned(p, in[0], in, groups);
  const Index channels = in[0].shape.back(), taps = as_given.windows.taps(), outputs = affine.map.outputs();
  if (channels % groups || channels * taps != affine.inputs)
    refuse("it takes ", affine.inputs / taps, " channels, not ", in[0].shape);
  const auto winograd = Winograd::of(affine, as_given.windows);
  if (!winograd && affine.is_dense_float32()) {
    const auto gains = [&](const Planned& each) {
      return PlaneConvolution::gains(each.windows, p.kernels.lanes, groups, outputs, p.is_last_layer());
    };
    const auto weights = [&affine](const Frame&) -> const Affine& { return affine; };
    if (gains(as_given)) return {in_planes(p, as_given, groups, outputs, weights)};
    const Index last = in[0].rank() - 1;
    Tensor turned = in[0].moved(last, 1);
    turned.strides = dense_strides(turned.shape);
    if (PlaneConvolution::is_worth_turning(as_given.windows, p.kernels.lanes, outputs / groups) &&
        gains(planned(p, turned.moved(1, last), in, groups))) {
      turned = p.dense(in[0].moved(last, 1));
      return {in_planes(p, planned(p, turned.moved(1, last), in, groups), groups, outputs, weights)};
    }
  }
  auto [windows, x, shape] =
      in[0].has_adjacent_features() || channels == groups ? as_given : planned(p, p.dense(in[0]), in, groups);
  const auto stays = [](const Sweep& each) {
    return each.size == 1 && each.step == 1 && !each.before && each.count == each.length;
  };
  if (stays(windows.down) && stays(windows.across)) return linear(p, {x});
  shape.back() = outputs;
  const Tensor y = p.make(Type::real, shape);
  const auto run = [&affine, winograd, one = windows, x = x.start](const Frame& frame, float* out,
                                                                   const Epilogue& epilogue) {
    Windows all = one;
    if (frame.streams > 1) all.images = frame.streams, all.image_stride = frame.apart<float>(x);
    if (winograd) return winograd->run(all, frame.at<float>(x), out, *frame.workspace, epilogue);
    affine.run({frame.at<float>(x), 1, all.count(), 0, 0, true, &all}, out, *frame.workspace, epilogue);
  };
  p.emit_layer(y, run, windows.images == 1);
  return {y};
}

// With weights, (taps, copies, channels), each channel gives so many outputs. They lie as (copies, channels).
template <Pooling pooling>
Tensors pool(Planner& p, const Tensors& in) {
  Planned as_given = planned(p, in[0], in, 1);
  const Index channels = as_given.windows.channels;
  Index copies = 1;
  Address weights, bias;
  if constexpr (pooling == Pooling::weighted) {
    if (in[3].rank() != 3) refuse("its weights must have taps, copies and channels, not the shape ", in[3].shape);
    require_shape(in[3], "its weights", {as_given.windows.taps(), copies = in[3].shape[1], channels});
    if (in[4].is_given()) require_shape(in[4], "its bias", {copies * channels}), bias = p.dense(in[4]).start;
    weights = p.dense(in[3]).start;
    Planned each = as_given;
    each.windows.channels = 1;
    if (copies == 1 && PlaneConvolution::gains(each.windows, p.kernels.lanes, channels, channels, false)) {
      return {in_planes(p, each, channels, channels, [=](const Frame& frame) {
        return Filter{frame.at<float>(weights), bias.buffer < 0 ? nullptr : frame.at<float>(bias), channels};
      })};
    }
  }
  auto [windows, x, shape] = in[0].has_adjacent_features() ? as_given : planned(p, p.dense(in[0]), in, 1);
  const Index width = shape.back() *= copies;
  const Tensor y = p.make(Type::real, shape);
  p.emit_layer(y, [=, kernel = p.kernels.pool_windows, threads = p.threads, windows = windows, x = x.start](
                      const Frame& frame, float* out, const Epilogue& epilogue) {
    const Index taps = windows.taps(), stride = round_up(taps, kLine), chunk = ceil_div(kFinishedValues, width);
    Buffer<Tap>& tables = frame.workspace->taps;
    tables.reserve(std::min(threads, kMaxThreads) * stride);
    const auto run_copies = [&](WindowRun run, Index pixel) {
      run.out_stride = width;
      for (Index at = 0; at < width; at += run.channels) {
        run.out = out + pixel * width + at;
        const auto own = [&](Address all) { return all.buffer < 0 ? nullptr : frame.at<float>(all) + at; };
        kernel(pooling, run, {own(weights), own(bias), width});
      }
    };
    share_out(threads, windows.count(), windows.count() * width * taps, [&](Index first, Index end, Index member) {
      for (; first < end; first += chunk) {
        const Index last = std::min(end, first + chunk);
        windows.each_run(frame.at<float>(x), first, last, tables.data() + member * stride, run_copies);
        epilogue(first * width, last * width);
      }
    });
  });
  return {y};
}

}  // namespace

Operators window_operators() {
  return {{"convolve", "fkk", convolve, 1, true},
          {"depthwise", "fkkfF", pool<Pooling::weighted>},
          {"pool_sum", "fkk", pool<Pooling::sum>},
          {"pool_largest", "fkk", pool<Pooling::largest>}};
}

}  // namespace leanlstm
