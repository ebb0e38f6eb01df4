// The Python module. Only leanlstm.runtime imports it; _native.pyi describes it.
#include "training/binding.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "dispatch.h"
#include "onnx/binding.h"
#include "tensors.h"

namespace nb = nanobind;
using namespace leanlstm;

namespace {

// Packed weights live in one buffer that the Python object beside the native one owns.
template <class T>
T* at(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

bool is_state(const FloatView& view, const Network& network, Index batch, Index width) {
  return view.has_shape({network.cells(), batch, width}) && view.is_contiguous();
}

// Fills in the sizes and layouts of a padded call, (steps, batch, features).
bool describe_padded(const Network& network, const FloatView& x, const FloatView& y, NetworkCall& call) {
  call.steps = x.shape[0];
  call.attendance.batch = x.shape[1];
  call.x = {x.data, x.strides[0], x.strides[1]};
  call.y = {y.data, y.strides[0], y.strides[1]};
  return x.has_shape({call.steps, x.shape[1], network.inputs()}) &&
         y.has_shape({call.steps, x.shape[1], network.outputs()});
}

// The same for a packed call, (rows, features), in which step t has the rows from starts[t] to starts[t + 1].
bool describe_packed(const Network& network, const FloatView& x, const FloatView& y, const HeldArray& starts_array,
                     NetworkCall& call) {
  const std::int64_t* starts = starts_array.values<std::int64_t>(starts_array.length());
  call.steps = starts_array.length() - 1;
  if (!starts || call.steps < 1 || starts[0] != 0) return false;
  for (Index step = 0; step < call.steps; ++step) {
    if (starts[step + 1] < starts[step] || starts[step + 1] - starts[step] > starts[1]) return false;
  }
  call.attendance.batch = starts[1];
  call.attendance.starts = starts;
  call.x = {x.data, 0, x.strides[0], 0, starts};
  call.y = {y.data, 0, y.strides[0], 0, starts};
  return x.has_shape({starts[call.steps], network.inputs()}) && y.has_shape({starts[call.steps], network.outputs()});
}

bool run_network(const Network& network, nb::handle x_array, nb::handle y_array, nb::handle h_array, nb::handle c_array,
                 nb::handle memory_array, nb::handle mask_array, nb::handle starts_array) {
  const HeldArray held_x(x_array, false), held_y(y_array, true), held_h(h_array, true), held_c(c_array, true);
  const HeldArray mask(mask_array, false), starts(starts_array, false);
  const FloatView x = held_x.floats(), y = held_y.floats(), h = held_h.floats(), c = held_c.floats();
  NetworkCall call{};
  if (!(starts_array.is_none() ? describe_padded(network, x, y, call) : describe_packed(network, x, y, starts, call))) {
    return false;
  }
  const Index batch = call.attendance.batch;
  if (!is_state(h, network, batch, network.cell_outputs()) || !is_state(c, network, batch, network.hidden()))
    return false;
  if (x.size() == 0) return true;
  if (!x.has_adjacent_features() || !y.has_adjacent_features()) return false;
  if (!mask_array.is_none() && !(call.attendance.mask = mask.values<std::uint8_t>(call.steps * batch))) return false;
  const HeldArray memory(memory_array, true);
  call.memory = const_cast<float*>(memory.values<float>(network.cells() * batch * network.memory_per_row()));
  if (!memory_array.is_none() && !call.memory) return false;
  call.h = h.data;
  call.c = c.data;
  nb::gil_scoped_release released;
  network.run(call);
  return true;
}

bool run_affine(const Affine& affine, nb::handle x_array, nb::handle y_array) {
  const HeldArray held_x(x_array, false), held_y(y_array, true);
  const FloatView x = held_x.floats(), y = held_y.floats();
  if (x.ndim == 0 || x.shape[x.ndim - 1] != affine.inputs) return false;
  const Rows rows = x.rows();
  if (y.ndim == 0 || y.size() != rows.count() * affine.map.outputs() || !y.is_contiguous()) return false;
  if (rows.count() > 0 && !x.has_adjacent_features()) return false;
  nb::gil_scoped_release released;
  affine.run(rows, y.data);
  return true;
}

}  // namespace

NB_MODULE(_native, module) {
  using Address = std::uintptr_t;
  using Factors = std::vector<Factor>;
  const auto maybe = [](const char* name) { return nb::arg(name).none(); };

  // Daemon threads and module-level engines outlive the interpreter's last collection.
  nb::set_leak_warnings(false);
  module.attr("PANEL_VECTORS") = kPanelVectors;
  module.attr("QUAD") = kQuad;
  module.attr("LEVEL_OFFSET") = kLevelOffset;
  module.attr("LINE") = kLine;

  module.def("instruction_sets", [] {
    nb::list sets;
    for (const auto& [kernels, supported, emulated] : instruction_sets()) {
      sets.append(nb::make_tuple(kernels->name, kernels->lanes, supported, emulated));
    }
    return sets;
  });

  nb::enum_<Precision>(module, "Precision")
      .value("float32", Precision::float32)
      .value("float16", Precision::float16)
      .value("int8", Precision::int8)
      .value("int4", Precision::int4);

  nb::class_<Factor>(module, "Factor")
      .def(
          "__init__",
          [](Factor* self, Precision precision, Index inputs, Index outputs, Address weights, Address scales,
             Address starts, Address steps, Address diagonals, Address first_blocks, Address columns, bool gates) {
            new (self) Factor{precision,
                              inputs,
                              outputs,
                              at<void>(weights),
                              at<float>(scales),
                              at<std::int32_t>(starts),
                              at<char>(steps),
                              at<float>(diagonals),
                              at<std::uint32_t>(first_blocks),
                              at<std::uint16_t>(columns),
                              gates};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("steps") = 0,
          nb::arg("diagonals") = 0, nb::arg("first_blocks") = 0, nb::arg("columns") = 0, nb::arg("gates") = false);

  nb::class_<Detector>(module, "Detector").def(nb::init<float, float, float, float, Index, Index>());

  nb::enum_<Curve>(module, "Curve")
      .value("sigmoid", Curve::sigmoid)
      .value("tanh", Curve::tanh)
      .value("relu", Curve::relu)
      .value("affine", Curve::affine)
      .value("leakyrelu", Curve::leakyrelu)
      .value("thresholdedrelu", Curve::thresholdedrelu)
      .value("scaledtanh", Curve::scaledtanh)
      .value("hardsigmoid", Curve::hardsigmoid)
      .value("elu", Curve::elu)
      .value("softsign", Curve::softsign)
      .value("softplus", Curve::softplus);

  nb::class_<Activation>(module, "Activation").def(nb::init<Curve, float, float>());

  nb::class_<Variant>(module, "Variant")
      .def("__init__",
           [](Variant* self, Activation gates, Activation candidate, Activation cell, float clip, Address peepholes,
              bool coupled) { new (self) Variant{gates, candidate, cell, clip, at<float>(peepholes), coupled}; });

  nb::class_<Memo>(module, "Memo")
      .def(nb::init<>())
      .def("__init__", [](Memo* self, std::string_view isa, Factors map, Address bias, Index entries, Address keys,
                          Address results, Index stride, Address slots, Index slot_count) {
        new (self) Memo{entries, map.front().inputs,    at<float>(keys), at<float>(results),
                        stride,  at<Memo::Slot>(slots), slot_count};
        nb::gil_scoped_release released;
        self->fill(kernels_named(isa), {map}, at<float>(bias));
      });

  nb::class_<Cell>(module, "Cell")
      .def(
          "__init__",
          [](Cell* self, std::vector<Factors> chains, Detector detector, std::optional<Variant> variant, Memo memo,
             Address bias, Address gate_bias, Address places, Index width, bool reverse, Index chunk_rows,
             Index max_slices, Index thread_rows) {
            new (self) Cell{{chains.at(0)},
                            {chains.at(1)},
                            {chains.at(2)},
                            {chains.at(3)},
                            {chains.at(4)},
                            {chains.at(5)},
                            detector,
                            variant,
                            memo,
                            at<float>(bias),
                            at<float>(gate_bias),
                            at<std::int32_t>(places),
                            width,
                            reverse,
                            chunk_rows,
                            max_slices,
                            thread_rows};
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg(), nb::arg(), nb::arg());

  nb::class_<Network>(module, "Network")
      .def("__init__",
           [](Network* self, std::string_view isa, std::vector<std::vector<Cell>> layers, Index threads,
              Index parallel_rows, Index span_rows) {
             new (self) Network{&kernels_named(isa), std::move(layers), threads, parallel_rows, span_rows};
           })
      .def("run", run_network, maybe("x"), maybe("y"), maybe("h"), maybe("c"), maybe("memory"), maybe("mask"),
           maybe("starts"))
      .def("run_tensors", run_tensors, maybe("x"), maybe("h"), maybe("c"), nb::arg("batch_first"))
      .def("step_tensors", step_tensors, maybe("x"), maybe("h"), maybe("c"));

  nb::class_<Affine>(module, "Affine")
      .def("__init__",
           [](Affine* self, std::string_view isa, Factors map, Address bias, Index exact, Address matrix, Index stride,
              Address places, Index inputs, Index threads, Index parallel_rows) {
             new (self) Affine{&kernels_named(isa),
                               {map},
                               at<float>(bias),
                               exact,
                               {at<float>(matrix), map.front().inputs, stride},
                               at<std::int32_t>(places),
                               inputs,
                               threads,
                               parallel_rows};
           })
      .def("run", run_affine, maybe("x"), maybe("y"))
      .def("run_tensor", run_tensor, maybe("x"));

  module.def("look_up", look_up);

  bind_training(module);
  bind_onnx(module);
}
