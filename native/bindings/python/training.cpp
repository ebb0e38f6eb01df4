#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>

#include "bindings/python/arrays.h"
#include "bindings/python/module.h"
#include "bindings/python/tensors.h"
#include "dispatch.h"
#include "training/product.h"
#include "training/spans.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// Named arrays, held for one call. Python has checked them; a mistake there must still not touch other memory.
class PassArrays {
 public:
  // The dict is read once: a short sequence would feel the making of a Python string for each lookup.
  explicit PassArrays(nb::dict arrays) {
    for (auto [name, array] : arrays) {
      if (!array.is_none()) held_.emplace_back(nb::cast<std::string>(name), array);
    }
  }

  bool has(const char* name) const { return find(name); }
  const HeldArray& hold(const char* name) const { return require(has(name), name), *find(name); }
  Index extent(const char* name, int axis) { return hold(name).floats().shape[axis]; }

  Grid grid(const char* name, Index rows, Index columns) {
    const FloatView view = hold(name).floats();
    require(view.has_shape({rows, columns}) && view.has_adjacent_features(), name);
    return {view.data, view.strides[0]};
  }

  Grid optional(const char* name, Index rows, Index columns) { return has(name) ? grid(name, rows, columns) : Grid{}; }

  template <class T>
  T* values(const char* name, Index count) {
    const T* found = has(name) ? hold(name).values<T>(count) : nullptr;
    require(found || !has(name), name);
    return const_cast<T*>(found);
  }

  static void require(bool holds, const char* name) {
    if (!holds) throw std::invalid_argument(std::string("a training pass cannot use its array ") + name);
  }

 private:
  struct Named {
    Named(std::string name, nb::handle array) : name(std::move(name)), array(array, true) {}

    std::string name;
    HeldArray array;
  };

  const HeldArray* find(std::string_view name) const {
    const auto found = std::find_if(held_.begin(), held_.end(), [&](const Named& each) { return each.name == name; });
    return found == held_.end() ? nullptr : &found->array;
  }

  std::deque<Named> held_;
};

// The instruction set, the kind of cell, whether it runs in reverse, the steps of a chunk, and the threads.
using Setting = std::tuple<std::string_view, std::string_view, bool, Index, Index>;

const Kind& trained_kind(const Kernels& kernels, std::string_view name) {
  for (const Kind& kind : kKinds) {
    if (name == kind.name && kernels.cells[&kind - kKinds].training.factors) return kind;
  }
  throw std::invalid_argument("there are no training kernels for a cell of kind " + std::string(name));
}

// Without its sequences and its tape.
Lesson cell_of(PassArrays& arrays, const Setting& setting, Index hidden) {
  const auto& [isa, kind, reverse, chunk_steps, threads] = setting;
  Lesson l{};
  l.kernels = &kernels_named(isa);
  l.kind = &trained_kind(*l.kernels, kind);
  l.reverse = reverse;
  l.chunk_steps = chunk_steps;
  l.threads = threads;
  l.steps = arrays.hold("starts").length() - 1;
  l.starts = arrays.values<std::int64_t>("starts", l.steps + 1);
  PassArrays::require(l.starts && l.steps > 0 && l.starts[0] == 0 && chunk_steps > 0 && threads > 0, "starts");
  l.batch = l.starts[1];
  for (Index step = 0, most = l.batch; step < l.steps; most = l.starts[step + 1] - l.starts[step], ++step) {
    PassArrays::require(l.starts[step] < l.starts[step + 1] && l.starts[step + 1] - l.starts[step] <= most, "starts");
  }
  l.inputs = arrays.extent("input", 1);
  l.hidden = hidden;
  l.fed = arrays.extent("recurrent", 1);
  l.input = arrays.grid("input", l.gate_rows(), l.inputs);
  l.recurrent = arrays.grid("recurrent", l.gate_rows(), l.fed);
  l.feedback = arrays.optional("feedback", l.fed, l.hidden);
  PassArrays::require(l.inputs > 0 && l.hidden > 0 && l.fed > 0 && (l.feedback || l.fed == l.hidden), "u");
  return l;
}

Lesson lesson_of(PassArrays& arrays, const Setting& setting) {
  Lesson l = cell_of(arrays, setting, arrays.extent("h", 1));
  const Index rows = l.starts[l.steps];
  l.x = arrays.grid("x", rows, l.inputs);
  l.h = arrays.grid("h", rows, l.hidden);
  l.u = arrays.grid("u", rows, l.fed);
  l.first_u = arrays.grid("first_u", l.batch, l.fed);
  l.gates = arrays.optional("gates", rows, kSums * l.width());
  l.marks = arrays.values<float>("marks", ceil_div(l.steps, l.chunk_steps) * l.batch * l.width());
  l.compact = arrays.values<std::uint8_t>("compact", rows * l.compact_row());
  PassArrays::require(!l.gates == !l.marks && !(l.gates && l.compact), "gates");
  return l;
}

Carried carried_of(PassArrays& arrays, const Lesson& l, const char* h, const char* u, const char* c) {
  return {arrays.grid(h, l.batch, l.width()), arrays.grid(u, l.batch, round_up(l.fed, l.kernels->lanes)),
          arrays.grid(c, l.batch, l.width())};
}

Carried state_of(PassArrays& arrays, const Lesson& l) { return carried_of(arrays, l, "state_h", "state_u", "state_c"); }
Carried carried_of(PassArrays& arrays, const Lesson& l) {
  return carried_of(arrays, l, "carried_h", "carried_u", "carried_c");
}

Gradients gradients_of(PassArrays& arrays, const Lesson& l) {
  const Index rows = l.starts[l.steps], gates = l.gate_rows(), lanes = l.kernels->lanes;
  const Gradients gradients{arrays.optional("d_h", rows, l.hidden),
                            arrays.optional("d_u", rows, l.fed),
                            arrays.optional("d_x", rows, l.inputs),
                            arrays.optional("d_input", gates, round_up(l.inputs, lanes)),
                            arrays.optional("d_recurrent", gates, round_up(l.fed, lanes)),
                            arrays.optional("d_feedback", l.fed, l.width()),
                            arrays.values<float>("d_bias", kSums * l.width())};
  PassArrays::require(l.feedback || !(gradients.feedback || gradients.u), "feedback");
  return gradients;
}

void run_forward(Setting setting, nb::dict named) {
  PassArrays arrays(named);
  const Lesson lesson = lesson_of(arrays, setting);
  const Carried state = state_of(arrays, lesson);
  const float* bias = arrays.values<float>("bias", kSums * lesson.width());
  nb::gil_scoped_release released;
  forward(lesson, bias, state);
}

void run_backward(Setting setting, nb::dict named) {
  PassArrays arrays(named);
  const Lesson lesson = lesson_of(arrays, setting);
  const Gradients gradients = gradients_of(arrays, lesson);
  const Carried carried = carried_of(arrays, lesson);
  PassArrays::require(lesson.gates || lesson.compact, "gates");
  nb::gil_scoped_release released;
  backward(lesson, gradients, carried);
}

// `cells` has a setting, arrays and the scale of dropout for each. The pass is the forward one if there is a y.
void run_spans(nb::list cells, Index span_steps, nb::dict named) {
  PassArrays sequences(named);
  std::deque<PassArrays> held;
  std::vector<Level> levels;
  PassArrays::require(cells.size() > 0 && span_steps > 0, "cells");
  for (nb::handle cell : cells) {
    PassArrays& arrays = held.emplace_back(nb::cast<nb::dict>(cell[1]));
    Level level{};
    const Lesson& l = level.lesson = cell_of(arrays, nb::cast<Setting>(cell[0]), arrays.extent("first_c", 1));
    const Lesson& below = levels.empty() ? l : levels.back().lesson;
    PassArrays::require(l.starts == below.starts && l.steps == below.steps && (&l == &below || l.inputs == below.fed),
                        "input");
    level.bias = arrays.values<float>("bias", kSums * l.width());
    level.kept = arrays.values<std::uint8_t>("kept", l.starts[l.steps] * l.inputs);
    level.scale = nb::cast<float>(cell[2]);
    level.first_u = arrays.grid("first_u", ceil_div(l.steps, span_steps) * l.batch, l.fed);
    level.first_c = arrays.grid("first_c", ceil_div(l.steps, span_steps) * l.batch, l.hidden);
    level.state = state_of(arrays, l);
    if (!sequences.has("y")) level.gradients = gradients_of(arrays, l), level.carried = carried_of(arrays, l);
    levels.push_back(level);
  }
  const Lesson &first = levels.front().lesson, &last = levels.back().lesson;
  const Index rows = first.starts[first.steps];
  const Grid x = sequences.grid("x", rows, first.inputs), d_x = sequences.optional("d_x", rows, first.inputs);
  const Grid y = sequences.optional("y", rows, last.fed), d_y = sequences.optional("d_y", rows, last.fed);
  nb::gil_scoped_release released;
  y ? forward_in_spans(levels, span_steps, x, y) : backward_in_spans(levels, span_steps, x, d_y, d_x);
}

// Each side is given as it is, or as its transpose under a name that ends in _t.
void run_product(std::string_view isa, Index threads, Index rows, Index terms, Index outputs, nb::dict named) {
  PassArrays arrays(named);
  const auto side = [&](const char* plain, const char* transposed, Index height, Index width) {
    return arrays.has(plain) ? Side{arrays.grid(plain, height, width), false}
                             : Side{arrays.grid(transposed, width, height), true};
  };
  const Kernels& kernels = kernels_named(isa);
  PassArrays::require(threads > 0 && terms > 0 && outputs > 0, "out");
  const Side left = side("left", "left_t", rows, terms), right = side("right", "right_t", terms, outputs);
  const Grid out = arrays.grid("out", rows, round_up(outputs, kernels.lanes));
  nb::gil_scoped_release released;
  train_product(kernels, threads, left, right, rows, terms, outputs, out);
}

nb::ndarray<nb::numpy, float> aligned(std::size_t rows, std::size_t columns, bool zeroed) {
  if (columns && rows > (std::uint64_t{1} << 56) / columns) throw std::bad_alloc();
  auto block = std::make_unique<FloatBlock>();
  block->reserve(rows * columns);
  if (zeroed) std::fill_n(block->data(), rows * columns, 0.0f);
  const nb::capsule owner(block.get(), [](void* own) noexcept { delete static_cast<FloatBlock*>(own); });
  return {block.release()->data(), {rows, columns}, owner};
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("view_rows", view_rows);
  module.def("aligned", aligned, nb::arg("rows"), nb::arg("columns"), nb::kw_only(), nb::arg("zeroed") = false);
  module.def("compact_bytes", [](std::string_view name, Index width) {
    const Kernels& kernels = kernels_named("portable");
    return compact_bytes(kernels.cells[&trained_kind(kernels, name) - kKinds].training.factors, width);
  });
  module.def("train_forward", run_forward);
  module.def("train_backward", run_backward);
  module.def("train_in_spans", run_spans);
  module.def("train_product", run_product);
}

}  // namespace leanlstm
