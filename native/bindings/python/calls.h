// The arrays that one call of a whole model takes and gives.
#pragma once

#include <deque>

#include "bindings/python/arrays.h"
#include "graph/planner.h"

namespace leanlstm {

namespace nb = nanobind;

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

inline bool holds(const Py_buffer& buffer, Element element) {
  const char code = buffer.format[0] && !buffer.format[1] ? buffer.format[0] : ' ';
  if (element == Element::float32 || element == Element::flag) return code == (element == Element::flag ? '?' : 'f');
  return (code == 'i' || code == 'l' || code == 'q') && buffer.itemsize == (element == Element::int32 ? 4 : 8);
}

// A graph's inputs and outputs as NumPy has them.
class Ports {
 public:
  Ports(const Graph& graph, nb::tuple names) : graph_(graph), names_(names) {
    if (names.size() != graph.inputs.size()) refuse("each input needs one name");
    const nb::module_ numpy = nb::module_::import_("numpy");
    empty_ = numpy.attr("empty");
    array_type_ = numpy.attr("ndarray");
    for (const Port& port : graph.outputs) types_.push_back(numpy.attr("dtype")(kElementNames[int(port.element)]));
  }

  // False unless `feeds` is a dict of just the inputs that are `wanted`, each a dense array of its very type. The
  // others get the rank kAbsent.
  template <class Wanted>
  bool read(nb::handle feeds, const Wanted& wanted, Held& held, Given* inputs) const {
    if (!PyDict_CheckExact(feeds.ptr())) return false;
    Py_ssize_t count = 0;
    for (std::size_t at = 0; at < graph_.inputs.size(); ++at) {
      inputs[at].rank = kAbsent;
      if (!wanted(at)) continue;
      PyObject* array = PyDict_GetItem(feeds.ptr(), PyTuple_GetItem(names_.ptr(), at));
      if (!array || reinterpret_cast<PyObject*>(Py_TYPE(array)) != array_type_.ptr()) return false;
      const Py_buffer* buffer = held.add(array, PyBUF_FORMAT);
      if (!buffer || buffer->ndim > kMostAxes || !holds(*buffer, graph_.inputs[at].element)) return false;
      inputs[at].data = buffer->buf, inputs[at].rank = buffer->ndim, ++count;
      std::copy_n(buffer->shape, buffer->ndim, inputs[at].shape);
    }
    return count == PyDict_Size(feeds.ptr());
  }

  nb::handle name(std::size_t input) const { return PyTuple_GetItem(names_.ptr(), input); }

  // Appends a new array for that output, with a first axis of `rows` unless that is kAbsent, and gives its data.
  void* append(nb::list& results, std::size_t output, const Shape& shape, Index rows, Held& held) const {
    const std::size_t first = rows != kAbsent;
    Index bytes = bytes_of(graph_.outputs[output].element);
    const nb::object sizes = nb::steal(PyTuple_New(first + shape.size()));
    if (!sizes) throw nb::python_error();
    for (std::size_t at = 0; at < first + shape.size(); ++at) {
      const Index size = at < first ? rows : shape[at - first];
      PyTuple_SetItem(sizes.ptr(), at, nb::int_(size).release().ptr()), bytes *= size;
    }
    const nb::object array = new_array(sizes, bytes, types_[output]);
    const Py_buffer* buffer = held.add(array.ptr(), PyBUF_WRITABLE);
    if (!buffer) throw std::bad_alloc();
    return results.append(array), buffer->buf;
  }

 private:
  // Memory that is fresh from the system faults on each page, which can take longer than the model. So a large output
  // is a view of a block that an earlier one has let go of.
  nb::object new_array(nb::handle shape, Index bytes, nb::handle type) const {
    constexpr Index kLeastBytes = 128 << 10, kKeptBytes = 32 << 20;
    static auto& blocks = *new std::deque<std::pair<nb::object, Index>>;  // they must outlive the interpreter
    static Index kept = 0;
    if (bytes < kLeastBytes || bytes > kKeptBytes) return empty_(shape, type);
    const auto found = std::find_if(blocks.begin(), blocks.end(), [&](const auto& each) {
      return Py_REFCNT(each.first.ptr()) == 1 && bytes <= each.second && each.second < 2 * bytes;
    });
    const bool is_new = found == blocks.end();
    const nb::object block = is_new ? empty_(bytes, "uint8") : found->first;
    if (is_new) blocks.emplace_back(block, bytes), kept += bytes;
    for (; kept > kKeptBytes; blocks.pop_front()) kept -= blocks.front().second;
    return array_type_(shape, type, block);
  }

  const Graph& graph_;
  nb::tuple names_;
  nb::object empty_, array_type_;
  std::vector<nb::object> types_;
};

}  // namespace leanlstm
