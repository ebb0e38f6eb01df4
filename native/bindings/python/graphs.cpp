// Whole models, on NumPy arrays.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include <deque>

#include "bindings/python/arrays.h"
#include "bindings/python/module.h"
#include "dispatch.h"
#include "executor/winograd.h"
#include "graph/model.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// Holds the buffers of one call's arrays.
class Held {
 public:
  Held() = default;
  Held(const Held&) = delete;
  ~Held() {
    for (std::size_t at = 0; at < count_; ++at) PyBuffer_Release(&buffers_[at]);
  }

  // Null unless it is a dense array.
  const Py_buffer* add(PyObject* array, int flags) {
    if (PyObject_GetBuffer(array, &buffers_[count_], flags | PyBUF_C_CONTIGUOUS) == 0) return &buffers_[count_++];
    PyErr_Clear();
    return nullptr;
  }

 private:
  Py_buffer buffers_[2 * kMostPorts];
  std::size_t count_ = 0;
};

bool holds(const Py_buffer& buffer, Element element) {
  const char code = buffer.format[0] && !buffer.format[1] ? buffer.format[0] : ' ';
  if (element == Element::float32 || element == Element::flag) return code == (element == Element::flag ? '?' : 'f');
  return (code == 'i' || code == 'l' || code == 'q') && buffer.itemsize == (element == Element::int32 ? 4 : 8);
}

std::vector<Runner> runners_of(const nb::tuple& parts) {
  std::vector<Runner> runners;
  for (nb::handle part : parts) {
    if (nb::isinstance<Network>(part)) {
      runners.emplace_back(&nb::cast<const Network&>(part));
    } else {
      runners.emplace_back(&nb::cast<const Affine&>(part));
    }
  }
  return runners;
}

class BoundModel : public Model {
 public:
  BoundModel(nb::object graph, nb::tuple parts, nb::tuple names, std::string_view isa)
      : Model(nb::cast<const Graph&>(graph), runners_of(parts), kernels_named(isa)),
        graph_(graph),
        parts_(parts),
        names_(names) {
    const Graph& own = Model::graph();
    if (names.size() != own.inputs.size()) refuse("each input needs one name");
    const nb::module_ numpy = nb::module_::import_("numpy");
    empty_ = numpy.attr("empty");
    array_type_ = numpy.attr("ndarray");
    for (const Port& port : own.outputs) types_.push_back(numpy.attr("dtype")(kElementNames[int(port.element)]));
  }

  // None unless `feeds` is a dict of just the inputs, each a dense array of its very type.
  nb::object run(nb::handle feeds) const {
    const Graph& graph = Model::graph();
    if (!PyDict_CheckExact(feeds.ptr()) || std::size_t(PyDict_Size(feeds.ptr())) != names_.size()) return nb::none();
    Held held;
    Given inputs[kMostPorts];
    for (std::size_t at = 0; at < names_.size(); ++at) {
      PyObject* array = PyDict_GetItem(feeds.ptr(), PyTuple_GetItem(names_.ptr(), at));
      if (!array || reinterpret_cast<PyObject*>(Py_TYPE(array)) != array_type_.ptr()) return nb::none();
      const Py_buffer* buffer = held.add(array, PyBUF_FORMAT);
      if (!buffer || buffer->ndim > kMostAxes || !holds(*buffer, graph.inputs[at].element)) return nb::none();
      inputs[at].data = buffer->buf;
      inputs[at].rank = buffer->ndim;
      std::copy_n(buffer->shape, buffer->ndim, inputs[at].shape);
    }
    // Found while the GIL is held, so that no fork can happen under the model's lock.
    const auto plan = Model::plan(inputs);
    nb::list results;
    void* outputs[kMostPorts];
    for (std::size_t at = 0; at < types_.size(); ++at) {
      const nb::object array = new_array(plan->outputs[at], types_[at]);
      const Py_buffer* buffer = held.add(array.ptr(), PyBUF_WRITABLE);
      if (!buffer) throw std::bad_alloc();
      outputs[at] = buffer->buf;
      results.append(array);
    }
    {
      nb::gil_scoped_release released;
      Model::run(*plan, inputs, outputs);
    }
    return results;
  }

 private:
  // Memory that is fresh from the system faults on each page, which can take longer than the model. So a large output
  // is a view of a block that an earlier one has let go of.
  nb::object new_array(const Tensor& output, nb::handle type) const {
    constexpr Index kLeastBytes = 128 << 10, kKeptBytes = 32 << 20;
    static auto& blocks = *new std::deque<std::pair<nb::object, Index>>;  // they must outlive the interpreter
    static Index kept = 0;
    const Index bytes = output.size() * bytes_of(output.type);
    if (bytes < kLeastBytes || bytes > kKeptBytes) return empty_(tuple_of(output.shape), type);
    const auto found = std::find_if(blocks.begin(), blocks.end(), [&](const auto& each) {
      return Py_REFCNT(each.first.ptr()) == 1 && bytes <= each.second && each.second < 2 * bytes;
    });
    const bool is_new = found == blocks.end();
    const nb::object block = is_new ? empty_(bytes, "uint8") : found->first;
    if (is_new) blocks.emplace_back(block, bytes), kept += bytes;
    for (; kept > kKeptBytes; blocks.pop_front()) kept -= blocks.front().second;
    return array_type_(tuple_of(output.shape), type, block);
  }

  static nb::object tuple_of(const Shape& shape) {
    nb::object tuple = nb::steal(PyTuple_New(shape.size()));
    if (!tuple) throw nb::python_error();
    for (std::size_t at = 0; at < shape.size(); ++at)
      PyTuple_SetItem(tuple.ptr(), at, nb::int_(shape[at]).release().ptr());
    return tuple;
  }

  nb::object graph_;
  nb::tuple parts_, names_;
  nb::object empty_, array_type_;
  std::vector<nb::object> types_;
};

}  // namespace

void bind_graphs(nb::module_& module) {
  module.def("winograd_share", Winograd::share);
  nb::class_<Model>(module, "ModelBase");
  nb::class_<BoundModel, Model>(module, "Model")
      .def(nb::init<nb::object, nb::tuple, nb::tuple, std::string_view>())
      .def("run", &BoundModel::run, nb::arg("feeds").none());
}

}  // namespace leanlstm
