// The operators that hold maps.
#include <algorithm>
#include <utility>

#include "graph/operators.h"

namespace leanlstm {
namespace {

// Writes the steps in which each row takes part, and returns whether any is left out.
bool mark_steps(const Whole* lengths, Index steps, Index batch, std::uint8_t* mask) {
  if (std::all_of(lengths, lengths + batch, [&](Whole length) { return length == steps; })) return false;
  for (Index row = 0; row < batch; ++row) {
    if (lengths[row] < 0 || lengths[row] > steps) refuse("a length is ", lengths[row], ", of ", steps, " steps");
    for (Index step = 0; step < steps; ++step) mask[step * batch + row] = step < lengths[row];
  }
  return true;
}

// The rows of all streams as one batch. Each stream's state lies together, where a network wants each cell's together.
void run_together(const Network& network, NetworkCall call, Index streams, Workspace& workspace) {
  const Index batch = std::exchange(call.attendance.batch, call.attendance.batch * streams), cells = network.cells();
  if (cells == 1) return network.run(call, workspace);
  const Index widths[] = {batch * network.h_width(), batch * network.c_width()};
  workspace.states.reserve(streams * cells * (widths[0] + widths[1]));
  float *const theirs[] = {call.h, call.c}, *const own[] = {call.h = workspace.states.data(),
                                                            call.c = call.h + streams * cells * widths[0]};
  const auto exchange = [&](bool back) {
    for (Index half = 0; half < 2; ++half) {
      for (Index at = 0; at < streams * cells; ++at) {
        float *one = theirs[half] + at * widths[half],
              *other = own[half] + (at % cells * streams + at / cells) * widths[half];
        std::copy_n(back ? other : one, widths[half], back ? one : other);
      }
    }
  };
  exchange(false), network.run(call, workspace), exchange(true);
}

// x, lengths, h, c and a mask to y, h and c, in the shapes that an Engine has.
Tensors recurrent(Planner& p, const Tensors& in) {
  const Network& network = part_as<Network>(p);
  if (in[0].rank() != 3) refuse("its input must have steps, rows and features, not the shape ", in[0].shape);
  const Index steps = in[0].shape[0], batch = in[0].shape[1], width = network.h_width();
  const bool by_ids = p.node().by_ids, pads = !p.node().unpadded;
  const std::vector<Cell>& last = network.layers.back();
  require_shape(in[0], "its input", {steps, batch, by_ids ? 1 : network.inputs()});
  const Tensor x = in[0].has_adjacent_features() ? in[0] : p.dense(in[0]);
  const Tensor y = p.make(Type::real, {steps, batch, pads ? network.outputs() : Index(last.size()) * last[0].hidden});
  const auto state = [&](const Tensor& first, Index size) {
    const Tensor own = p.make(Type::real, {network.cells(), batch, size});
    if (first.is_given()) require_shape(first, "its state", own.shape);
    p.copy(first.is_given() ? first : p.zero(Type::real), own);
    return own;
  };
  const Tensor h = state(in[2], width), c = state(in[3], network.c_width());
  Address lengths, flags, mask;
  if (in[1].is_given() && in[4].is_given()) refuse("it has both lengths and a mask");
  if (in[1].is_given()) require_shape(in[1], "its lengths", {batch}), lengths = p.dense(in[1]).start;
  if (in[4].is_given()) require_shape(in[4], "its mask", {steps, batch}), flags = p.dense(in[4]).start;
  if (in[1].is_given() || in[4].is_given()) mask = p.make(Type::whole, {ceil_div(steps * batch, sizeof(Whole))}).start;
  NetworkCall planned{};
  planned.steps = steps;
  planned.pads = pads;
  planned.attendance.batch = batch;
  planned.x = {nullptr, x.strides[0], x.strides[1]};
  planned.y = {nullptr, y.strides[0], y.strides[1]};
  const auto run = [=, &network, x = x.start, y = y.start, h = h.start, c = c.start](const Frame& frame) {
    NetworkCall call = planned;
    by_ids ? void(call.x.ids = frame.at<Whole>(x)) : void(call.x.data = frame.at<float>(x));
    call.y.data = frame.at<float>(y);
    call.h = frame.at<float>(h), call.c = frame.at<float>(c);
    if (flags.buffer >= 0) {
      std::transform(frame.at<Whole>(flags), frame.at<Whole>(flags) + steps * batch, frame.at<std::uint8_t>(mask),
                     [](Whole flag) { return flag != 0; });
      call.attendance.mask = frame.at<std::uint8_t>(mask);
    } else if (lengths.buffer >= 0) {
      const Whole* length = frame.at<Whole>(lengths);
      if (mark_steps(length, steps, batch, frame.at<std::uint8_t>(mask)))
        call.attendance.mask = frame.at<std::uint8_t>(mask);
      for (Index at = 0; at < network.cells() * batch; ++at) {
        if (length[at % batch]) continue;  // a row of no steps ends in zeros, as in ONNX Runtime
        std::fill_n(call.h + at * width, width, 0.0f);
        std::fill_n(call.c + at * network.c_width(), network.c_width(), 0.0f);
      }
    }
    if (frame.streams == 1) return network.run(call, *frame.workspace);
    if (batch == 1) call.x.row_stride = by_ids ? frame.apart<Whole>(x) : frame.apart<float>(x);
    if (batch == 1) call.y.row_stride = frame.apart<float>(y);
    run_together(network, call, frame.streams, *frame.workspace);
  };
  const bool rows_follow = batch == 1 || (steps == 1 && x.strides[1] * batch == p.values_in_buffer_of(x));
  p.emit(h, Step(run, rows_follow && mask.buffer < 0));
  return {y, h, c};
}

// Where a row is masked, its output of the step before is repeated. Before the first live step that is zero.
Tensors hold(Planner& p, const Tensors& in) {
  if (in[0].rank() != 3) refuse("its input must have steps, rows and features, not the shape ", in[0].shape);
  require_shape(in[1], "its mask", in[0].without(2).shape);
  const Tensor y = p.dense(in[0]), mask = p.dense(in[1]), held = p.make(Type::real, y.shape);
  p.emit(held, [rows = mask.size(), batch = y.shape[1], width = y.shape[2], y = y.start, mask = mask.start,
                to = held.start](const Frame& frame) {
    float* out = frame.at<float>(to);
    for (Index row = 0; row < rows; ++row, out += width) {
      const bool live = frame.at<Whole>(mask)[row];
      if (!live && row < batch) {
        std::fill_n(out, width, 0.0f);
      } else {
        std::copy_n(live ? frame.at<float>(y) + row * width : out - batch * width, width, out);
      }
    }
  });
  return {held};
}

}  // namespace

Tensors linear(Planner& p, const Tensors& in) {
  const Affine& affine = part_as<Affine>(p);
  const bool padded = !p.node().unpadded;
  const Index inputs = padded ? affine.inputs : affine.map.inputs();
  Shape shape = in[0].shape;
  if (shape.empty() || shape.back() != inputs) refuse("it takes ", inputs, " features, not ", shape);
  // The rows are taken as they lie in memory, and the result lies likewise.
  Shape order = in[0].without(in[0].rank() - 1).memory_order();
  order.push_back(in[0].rank() - 1);
  const Tensor sorted = in[0].permuted(order);
  shape = sorted.shape;
  const Index inner = shape.size() > 1 ? shape.end()[-2] : 1;
  Tensor x = p.reshaped(sorted, {inner ? in[0].size() / inputs / inner : 0, inner, inputs});
  if (!x.has_adjacent_features()) x = p.dense(x);
  shape.back() = affine.map.outputs();
  const Tensor y = p.make(Type::real, shape);
  const Rows grid = inner == 1 ? Rows{nullptr, 1, x.shape[0], 0, x.strides[0], padded}
                               : Rows{nullptr, x.shape[0], inner, x.strides[0], x.strides[1], padded};
  const auto multiply = [&affine, grid, from = x.start](const Frame& frame, float* out, const Epilogue& epilogue) {
    Rows rows = grid;
    rows.data = frame.at<float>(from), rows.step = frame.step;
    if (frame.streams > 1) {
      rows.outer = frame.streams, rows.inner = grid.count(), rows.outer_stride = frame.apart<float>(from);
      if (rows.inner == 1) rows.inner_stride = rows.outer_stride;
    }
    affine.run(rows, out, *frame.workspace, epilogue);
  };
  p.emit_layer(y, multiply, grid.are_evenly_spaced());
  return {y.permuted(inverse_of(order))};
}

Operators layer_operators() {
  return {{"linear", "f", linear, 1, true}, {"recurrent", "fIFFI", recurrent, 3, true}, {"hold", "fi", hold}};
}

}  // namespace leanlstm
