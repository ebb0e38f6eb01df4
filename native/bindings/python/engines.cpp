// Packed networks and affine maps, on NumPy arrays.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "bindings/python/arrays.h"
#include "bindings/python/module.h"
#include "bindings/python/tensors.h"
#include "packer/parts.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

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
  if (!is_state(h, network, batch, network.h_width())) return false;
  if (network.c_width() ? !is_state(c, network, batch, network.c_width()) : !c_array.is_none()) return false;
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

// Each stored array by its name, as (type, shape, bytes).
template <class Runner>
nb::dict unpack(const Packed<Runner>& packed) {
  nb::dict arrays;
  for (const auto& [name, unpacking] : packed.unpackings) {
    nb::bytes content(nullptr, bytes_of(unpacking.dtype, unpacking.shape));
    char* data = PyBytes_AsString(content.ptr());
    {
      nb::gil_scoped_release released;
      unpacking.write(data);
    }
    arrays[nb::cast(name)] = nb::make_tuple(unpacking.dtype, unpacking.shape, content);
  }
  return arrays;
}

// Networks as small as those of tests would get one chunk on one thread.
void force_schedule(Network& network, Index chunk_rows, Index max_slices, Index thread_rows, Index span_rows) {
  if (std::min({chunk_rows, max_slices, thread_rows, span_rows}) < 1) throw nb::value_error("a schedule is positive");
  network.parallel_rows = 1;
  network.span_rows = span_rows;
  for (std::vector<Cell>& layer : network.layers) {
    for (Cell& cell : layer) cell.chunk_rows = chunk_rows, cell.max_slices = max_slices, cell.thread_rows = thread_rows;
  }
}

// A row that is looked up then shows.
void spoil_tables(Network& network) {
  for (const Cell& cell : network.layers[0]) std::fill_n(cell.memo.results, cell.memo.entries * cell.memo.stride, NAN);
}

template <class Runner>
void bind_packed(nb::module_& module, const char* name) {
  nb::class_<Packed<Runner>, Runner>(module, name)
      .def_ro("nbytes", &Packed<Runner>::bytes)
      .def("unpack", unpack<Runner>);
}

}  // namespace

void bind_engines(nb::module_& module) {
  const auto maybe = [](const char* name) { return nb::arg(name).none(); };
  nb::class_<Network>(module, "Network")
      .def_prop_ro("inputs", &Network::inputs)
      .def_prop_ro("outputs", &Network::outputs)
      .def_prop_ro("h_width", &Network::h_width)
      .def_prop_ro("c_width", &Network::c_width)
      .def("run", run_network, maybe("x"), maybe("y"), maybe("h"), maybe("c"), maybe("memory"), maybe("mask"),
           maybe("starts"))
      .def("run_tensors", run_tensors, maybe("x"), maybe("h"), maybe("c"), nb::arg("batch_first"))
      .def("step_tensors", step_tensors, maybe("x"), maybe("h"), maybe("c"))
      // These two are for tests.
      .def("force_schedule", force_schedule)
      .def("spoil_tables", spoil_tables);
  nb::class_<Affine>(module, "Affine")
      .def_ro("inputs", &Affine::inputs)
      .def_prop_ro("outputs", [](const Affine& affine) { return affine.map.outputs(); })
      .def_prop_ro("groups", &Affine::group_count)
      .def_rw("parallel_rows", &Affine::parallel_rows)
      .def("run", run_affine, maybe("x"), maybe("y"))
      .def("run_tensor", run_tensor, maybe("x"));
  bind_packed<Network>(module, "PackedNetwork");
  bind_packed<Affine>(module, "PackedAffine");
  module.def("look_up", look_up);
}

}  // namespace leanlstm
