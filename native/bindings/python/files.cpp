// The loader and the packer. Files come as Python's file objects, and arrays as (type, shape, buffer) by name.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "bindings/python/arrays.h"
#include "bindings/python/module.h"
#include "dispatch.h"
#include "graph/graph.h"
#include "loader/model.h"
#include "packer/parts.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// The caller has given up the GIL.
Source source_of(nb::handle file) {
  return [file](char* buffer, Index size) {
    nb::gil_scoped_acquire held;
    const nb::object view = nb::steal(PyMemoryView_FromMemory(buffer, size, PyBUF_WRITE));
    return std::clamp<Index>(nb::cast<Index>(file.attr("readinto")(view)), 0, size);
  };
}

// Python's arrays, held for one call.
struct GivenArrays {
  Arrays arrays;
  std::deque<HeldArray> held;

  explicit GivenArrays(const nb::dict& given) {
    for (const auto& [key, value] : given) {
      Array array{
          nb::cast<std::string>(key), nb::cast<std::string>(value[0]), nb::cast<std::vector<Index>>(value[1]), {}, 0};
      array.bytes = bytes_of(array.dtype, array.shape);
      array.data = held.emplace_back(value[2], false).values<char>(array.bytes);
      if (!array.data) refuse("the bytes of ", array.name, " are not those of its type and shape");
      arrays.emplace(array.name, array);
    }
  }
};

// The views keep the container alive.
nb::dict arrays_of(nb::pointer_and_handle<Container> self) {
  nb::dict found;
  for (const auto& [name, array] : self.p->arrays()) {
    nb::ndarray<nb::numpy, const std::uint8_t> view(array.data, {std::size_t(array.bytes)}, self.h);
    found[nb::cast(name)] = nb::make_tuple(array.dtype, array.shape, view.cast());
  }
  return found;
}

// Copies, in the order of the description.
nb::list constants_of(const Graph& graph) {
  nb::list found;
  for (const Constant& each : graph.constants) {
    const nb::bytes data(each.data.data(), checked_size(each.shape) * bytes_of(each.type));
    found.append(nb::make_tuple(each.type == Type::real ? "float32" : "int64", each.shape, data));
  }
  return found;
}

using AnyPacked = std::variant<Packed<Network>, Packed<Affine>>;

template <class Find>
nb::object packed(const Find& part, std::string_view isa, Index threads) {
  if (threads < 1) refuse("threads must be at least 1");
  AnyPacked made = [&] {
    nb::gil_scoped_release released;
    return std::visit([&](const auto& each) { return AnyPacked(pack(each, kernels_named(isa), threads)); }, part());
  }();
  return std::visit([](auto& each) { return nb::cast(std::move(each)); }, made);
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<Container>(module, "Container")
      .def("__init__",
           [](Container* self, nb::handle file, std::string name, Index version, std::string writer,
              std::string remedy) {
             nb::gil_scoped_release released;
             new (self) Container({name, version, writer, remedy}, source_of(file));
           })
      .def_prop_ro("manifest", &Container::manifest)
      .def_prop_ro("digest", &Container::digest)
      .def("arrays", arrays_of);
  nb::class_<ModelFile, Container>(module, "ModelFile")
      .def("__init__",
           [](ModelFile* self, nb::handle file) {
             nb::gil_scoped_release released;
             new (self) ModelFile(source_of(file));
           })
      .def("pack", [](const ModelFile& self, std::string_view name, std::string_view isa, Index threads) {
        return packed([&] { return self.part(name); }, isa, threads);
      });
  module.def("pack", [](std::string_view entry, const nb::dict& arrays, std::string_view isa, Index threads) {
    const GivenArrays given(arrays);
    return packed([&] { return read_part(entry, given.arrays); }, isa, threads);
  });
  nb::class_<Graph>(module, "Graph")
      .def("__init__", [](Graph* self, std::string_view json,
                          const nb::dict& arrays) { new (self) Graph(read_graph(json, GivenArrays(arrays).arrays)); })
      .def("constants", constants_of);
  module.def("check_limits", [](std::string_view manifest, const nb::dict& arrays) {
    check_limits(manifest, GivenArrays(arrays).arrays);
  });
}

}  // namespace leanlstm
