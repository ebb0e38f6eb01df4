#include "training/binding.h"

#include <nanobind/stl/string_view.h>

#include <deque>
#include <stdexcept>
#include <string>

#include "arrays.h"
#include "dispatch.h"
#include "training/pass.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// Named arrays, held for one call. Python has checked them; a mistake there must still not touch other memory.
class Arrays {
 public:
  explicit Arrays(nb::dict arrays) : arrays_(std::move(arrays)) {}

  bool has(const char* name) const { return arrays_.contains(name) && !arrays_[name].is_none(); }
  const HeldArray& hold(const char* name) { return held_.emplace_back(arrays_[name], true); }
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
  nb::dict arrays_;
  std::deque<HeldArray> held_;
};

Lesson lesson_of(Arrays& arrays, std::string_view isa, bool reverse, Index chunk_steps, Index threads) {
  Lesson l{};
  l.kernels = &kernels_named(isa);
  l.reverse = reverse;
  l.chunk_steps = chunk_steps;
  l.threads = threads;
  l.steps = arrays.hold("starts").length() - 1;
  l.starts = arrays.values<std::int64_t>("starts", l.steps + 1);
  Arrays::require(l.starts && l.steps > 0 && l.starts[0] == 0 && chunk_steps > 0 && threads > 0, "starts");
  l.batch = l.starts[1];
  for (Index step = 0, most = l.batch; step < l.steps; most = l.starts[step + 1] - l.starts[step], ++step) {
    Arrays::require(l.starts[step] < l.starts[step + 1] && l.starts[step + 1] - l.starts[step] <= most, "starts");
  }
  const Index rows = l.starts[l.steps];
  l.inputs = arrays.extent("x", 1);
  l.hidden = arrays.extent("h", 1);
  l.fed = arrays.extent("u", 1);
  l.x = arrays.grid("x", rows, l.inputs);
  l.h = arrays.grid("h", rows, l.hidden);
  l.u = arrays.grid("u", rows, l.fed);
  l.first_u = arrays.grid("first_u", l.batch, l.fed);
  l.input = arrays.grid("input", kGates * l.width(), l.inputs);
  l.recurrent = arrays.grid("recurrent", kGates * l.width(), l.fed);
  l.feedback = arrays.optional("feedback", l.fed, l.hidden);
  l.gates = arrays.optional("gates", rows, kGates * l.width());
  l.marks = arrays.values<float>("marks", ceil_div(l.steps, chunk_steps) * l.batch * l.width());
  l.compact = arrays.values<std::uint8_t>("compact", rows * compact_bytes(l.width()));
  Arrays::require(l.inputs > 0 && l.hidden > 0 && l.fed > 0 && (l.feedback || l.fed == l.hidden), "u");
  Arrays::require(!l.gates == !l.marks && !(l.gates && l.compact), "gates");
  return l;
}

Carried carried_of(Arrays& arrays, const Lesson& l) {
  return {arrays.grid("carried_h", l.batch, l.width()),
          arrays.grid("carried_u", l.batch, round_up(l.fed, l.kernels->lanes)),
          arrays.grid("carried_c", l.batch, l.width())};
}

void run_forward(std::string_view isa, bool reverse, Index chunk_steps, Index threads, nb::dict named) {
  Arrays arrays(named);
  const Lesson lesson = lesson_of(arrays, isa, reverse, chunk_steps, threads);
  const Carried state = carried_of(arrays, lesson);
  const float* bias = arrays.values<float>("bias", kGates * lesson.width());
  nb::gil_scoped_release released;
  forward(lesson, bias, state);
}

void run_backward(std::string_view isa, bool reverse, Index chunk_steps, Index threads, nb::dict named) {
  Arrays arrays(named);
  const Lesson l = lesson_of(arrays, isa, reverse, chunk_steps, threads);
  const Index rows = l.starts[l.steps], gates = kGates * l.width(), lanes = l.kernels->lanes;
  const Gradients gradients{arrays.optional("d_h", rows, l.hidden),
                            arrays.optional("d_u", rows, l.fed),
                            arrays.optional("d_x", rows, l.inputs),
                            arrays.optional("d_input", gates, round_up(l.inputs, lanes)),
                            arrays.optional("d_recurrent", gates, round_up(l.fed, lanes)),
                            arrays.optional("d_feedback", l.fed, l.width()),
                            arrays.values<float>("d_bias", gates)};
  const Carried carried = carried_of(arrays, l);
  Arrays::require((l.gates || l.compact) && (l.feedback || !(gradients.feedback || gradients.u)), "gates");
  nb::gil_scoped_release released;
  backward(l, gradients, carried);
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("compact_bytes", compact_bytes);
  module.def("train_forward", run_forward);
  module.def("train_backward", run_backward);
}

}  // namespace leanlstm
