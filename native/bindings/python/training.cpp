#include <nanobind/stl/string_view.h>

#include <deque>
#include <stdexcept>
#include <string>

#include "bindings/python/arrays.h"
#include "bindings/python/module.h"
#include "dispatch.h"
#include "training/pass.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// Named arrays, held for one call. Python has checked them; a mistake there must still not touch other memory.
class PassArrays {
 public:
  explicit PassArrays(nb::dict arrays) : arrays_(std::move(arrays)) {}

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

const Kind& trained_kind(const Kernels& kernels, std::string_view name) {
  for (const Kind& kind : kKinds) {
    if (name == kind.name && kernels.cells[&kind - kKinds].training.factors) return kind;
  }
  throw std::invalid_argument("there are no training kernels for a cell of kind " + std::string(name));
}

Lesson lesson_of(PassArrays& arrays, std::string_view isa, std::string_view kind, bool reverse, Index chunk_steps,
                 Index threads) {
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
  const Index rows = l.starts[l.steps];
  l.inputs = arrays.extent("x", 1);
  l.hidden = arrays.extent("h", 1);
  l.fed = arrays.extent("u", 1);
  l.x = arrays.grid("x", rows, l.inputs);
  l.h = arrays.grid("h", rows, l.hidden);
  l.u = arrays.grid("u", rows, l.fed);
  l.first_u = arrays.grid("first_u", l.batch, l.fed);
  l.input = arrays.grid("input", l.gate_rows(), l.inputs);
  l.recurrent = arrays.grid("recurrent", l.gate_rows(), l.fed);
  l.feedback = arrays.optional("feedback", l.fed, l.hidden);
  l.gates = arrays.optional("gates", rows, kSums * l.width());
  l.marks = arrays.values<float>("marks", ceil_div(l.steps, chunk_steps) * l.batch * l.width());
  l.compact = arrays.values<std::uint8_t>("compact", rows * l.compact_row());
  PassArrays::require(l.inputs > 0 && l.hidden > 0 && l.fed > 0 && (l.feedback || l.fed == l.hidden), "u");
  PassArrays::require(!l.gates == !l.marks && !(l.gates && l.compact), "gates");
  return l;
}

Carried carried_of(PassArrays& arrays, const Lesson& l) {
  return {arrays.grid("carried_h", l.batch, l.width()),
          arrays.grid("carried_u", l.batch, round_up(l.fed, l.kernels->lanes)),
          arrays.grid("carried_c", l.batch, l.width())};
}

void run_forward(std::string_view isa, std::string_view kind, bool reverse, Index chunk_steps, Index threads,
                 nb::dict named) {
  PassArrays arrays(named);
  const Lesson lesson = lesson_of(arrays, isa, kind, reverse, chunk_steps, threads);
  const Carried state = carried_of(arrays, lesson);
  const float* bias = arrays.values<float>("bias", kSums * lesson.width());
  nb::gil_scoped_release released;
  forward(lesson, bias, state);
}

void run_backward(std::string_view isa, std::string_view kind, bool reverse, Index chunk_steps, Index threads,
                  nb::dict named) {
  PassArrays arrays(named);
  const Lesson l = lesson_of(arrays, isa, kind, reverse, chunk_steps, threads);
  const Index rows = l.starts[l.steps], gates = l.gate_rows(), lanes = l.kernels->lanes;
  const Gradients gradients{arrays.optional("d_h", rows, l.hidden),
                            arrays.optional("d_u", rows, l.fed),
                            arrays.optional("d_x", rows, l.inputs),
                            arrays.optional("d_input", gates, round_up(l.inputs, lanes)),
                            arrays.optional("d_recurrent", gates, round_up(l.fed, lanes)),
                            arrays.optional("d_feedback", l.fed, l.width()),
                            arrays.values<float>("d_bias", kSums * l.width())};
  const Carried carried = carried_of(arrays, l);
  PassArrays::require((l.gates || l.compact) && (l.feedback || !(gradients.feedback || gradients.u)), "gates");
  nb::gil_scoped_release released;
  backward(l, gradients, carried);
}

}  // namespace

void bind_training(nb::module_& module) {
  module.def("compact_bytes", [](std::string_view name, Index width) {
    const Kernels& kernels = kernels_named("portable");
    return compact_bytes(kernels.cells[&trained_kind(kernels, name) - kKinds].training.factors, width);
  });
  module.def("train_forward", run_forward);
  module.def("train_backward", run_backward);
}

}  // namespace leanlstm
