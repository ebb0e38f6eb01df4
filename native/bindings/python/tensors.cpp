#include "bindings/python/tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdlib>

#include "bindings/python/arrays.h"

namespace nb = nanobind;

namespace leanlstm {
namespace {

// The part of DLPack's stable ABI (major version 1) that is used here.
struct Version {
  std::uint32_t major, minor;
};

struct Tensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct OwnedTensor {
  Version version;
  void* context;
  void (*deleter)(OwnedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

struct ExchangeApi {
  Version version;
  void *previous, *allocate, *export_owned;
  int (*import_owned)(OwnedTensor*, void** object);
  int (*view)(void* object, Tensor*);
};

constexpr int kCpu = 1, kInt = 0, kFloat = 2;

// Reads and makes tensors of one type.
class Exchange {
 public:
  explicit Exchange(nb::handle example) : type_(example.type()) {
    // The last type is remembered, and kept alive so that its address cannot be another's.
    static nb::handle known_type;
    static const ExchangeApi* known_api = nullptr;
    if (!type_.is(known_type)) {
      const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
      const char* name = "dlpack_exchange_api";
      const bool offered = PyCapsule_IsValid(capsule.ptr(), name);
      known_api = offered ? static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name)) : nullptr;
      std::exchange(known_type, type_.inc_ref()).dec_ref();
    }
    if (known_api && known_api->version.major == 1 && known_api->view) api_ = known_api;
  }

  // False unless it is on the CPU, of this type of number and of at most three dimensions.
  bool read(nb::handle object, int type_code, int bits, Tensor& tensor) const {
    if (!api_ || !object.type().is(type_)) return false;
    if (api_->view(object.ptr(), &tensor) != 0) return PyErr_Clear(), false;
    const bool typed = tensor.type_code == type_code && tensor.bits == bits && tensor.lanes == 1;
    return typed && tensor.device_type == kCpu && tensor.ndim <= 3 && tensor.data && tensor.strides &&
           !is_negated(object);
  }

  // PyTorch negates some views lazily, by a flag that DLPack does not show.
  static bool is_negated(nb::handle object) {
    static PyObject* const name = PyUnicode_InternFromString("is_neg");
    const nb::object answer = nb::steal(PyObject_CallMethodNoArgs(object.ptr(), name));
    if (!answer.is_valid()) PyErr_Clear();
    return answer.ptr() == Py_True;
  }

  FloatView view(nb::handle object) const {
    Tensor tensor;
    if (!read(object, kFloat, 32, tensor)) return {};
    FloatView view{reinterpret_cast<float*>(static_cast<char*>(tensor.data) + tensor.byte_offset), tensor.ndim};
    std::copy_n(tensor.shape, view.ndim, view.shape);
    std::copy_n(tensor.strides, view.ndim, view.strides);
    return view.size() > 0 && view.has_adjacent_features() ? view : FloatView{};
  }

  // A new tensor of the shape of `view`, whose data and strides are filled in. `transposed` lays axis 1 outermost.
  nb::object make(FloatView& view, bool transposed = false) const {
    struct Block {
      OwnedTensor owned;
      std::int64_t shape[3], strides[3];
    };
    for (Index axis = view.ndim - 1, stride = 1; axis >= 0; stride *= view.shape[axis--]) view.strides[axis] = stride;
    if (transposed) view.strides[0] = view.shape[2], view.strides[1] = view.shape[0] * view.shape[2];

    auto* block = static_cast<Block*>(std::malloc(sizeof(Block) + kLine + view.size() * sizeof(float)));
    if (!block) throw std::bad_alloc();
    view.data = reinterpret_cast<float*>(round_up(reinterpret_cast<Index>(block + 1), kLine));
    std::copy_n(view.shape, view.ndim, block->shape);
    std::copy_n(view.strides, view.ndim, block->strides);
    const Tensor tensor{view.data, kCpu, 0, view.ndim, kFloat, 32, 1, block->shape, block->strides, 0};
    block->owned = {{1, 0}, nullptr, [](OwnedTensor* owned) { std::free(owned); }, 0, tensor};
    void* object = nullptr;
    if (api_->import_owned(&block->owned, &object) != 0) throw nb::python_error();
    return nb::steal(static_cast<PyObject*>(object));
  }

 private:
  nb::handle type_;
  const ExchangeApi* api_ = nullptr;
};

// One half of a state: what the caller gave, if anything, and the new tensor that starts as a copy of it.
struct StateTensor {
  FloatView given, made;

  StateTensor(const Exchange& exchange, nb::handle object, std::initializer_list<Index> shape)
      : given(exchange.view(object)), fits(object.is_none() || (given.has_shape(shape) && given.is_contiguous())) {
    made.ndim = shape.size();
    std::copy(shape.begin(), shape.end(), made.shape);
  }

  nb::object make(const Exchange& exchange) {
    if (!made.size()) return {};  // the c of a kind that has none
    nb::object tensor = exchange.make(made);
    given.data ? std::copy_n(given.data, made.size(), made.data) : std::fill_n(made.data, made.size(), 0.0f);
    return tensor;
  }

  bool fits;
};

bool is_whole(const Network& network, nb::handle h, nb::handle c) {
  return c.is_none() == (h.is_none() || !network.c_width());
}

void run_released(const Network& network, const FloatView& x, const FloatView& y, int step_axis, float* h, float* c) {
  const int row_axis = 1 - step_axis;
  nb::gil_scoped_release released;
  network.run({x.shape[step_axis],
               {x.shape[row_axis], nullptr, nullptr},
               {x.data, x.strides[step_axis], x.strides[row_axis]},
               {y.data, y.strides[step_axis], y.strides[row_axis]},
               h,
               c});
}

}  // namespace

nb::object run_tensors(const Network& network, nb::handle x_tensor, nb::handle h_tensor, nb::handle c_tensor,
                       bool batch_first) {
  const Exchange exchange(x_tensor);
  const FloatView x = exchange.view(x_tensor);
  if (x.ndim < 2 || x.shape[x.ndim - 1] != network.inputs() || !is_whole(network, h_tensor, c_tensor))
    return nb::none();
  const bool batched = x.ndim == 3;
  const int step_axis = batched && batch_first;
  const auto state = [&](nb::handle object, Index width) {
    return batched ? StateTensor(exchange, object, {network.cells(), x.shape[1 - step_axis], width})
                   : StateTensor(exchange, object, {network.cells(), width});
  };
  StateTensor h = state(h_tensor, network.h_width()), c = state(c_tensor, network.c_width());
  if (!h.fits || !c.fits) return nb::none();

  FloatView y = x;
  y.shape[y.ndim - 1] = network.outputs();
  const nb::object new_y = exchange.make(y, step_axis == 1), new_h = h.make(exchange), new_c = c.make(exchange);
  run_released(network, batched ? x : x.expanded(1), batched ? y : y.expanded(1), step_axis, h.made.data, c.made.data);
  return new_c ? nb::make_tuple(new_y, new_h, new_c) : nb::make_tuple(new_y, new_h);
}

nb::object step_tensors(const Network& network, nb::handle x_tensor, nb::handle h_tensor, nb::handle c_tensor) {
  const Exchange exchange(x_tensor);
  FloatView x = exchange.view(x_tensor);
  if (x.ndim < 1 || x.ndim > 2 || x.shape[x.ndim - 1] != network.inputs() || network.cells() != 1 ||
      !is_whole(network, h_tensor, c_tensor)) {
    return nb::none();
  }
  const auto state = [&](nb::handle object, Index width) {
    return x.ndim == 2 ? StateTensor(exchange, object, {x.shape[0], width}) : StateTensor(exchange, object, {width});
  };
  StateTensor h = state(h_tensor, network.h_width()), c = state(c_tensor, network.c_width());
  if (!h.fits || !c.fits) return nb::none();

  const nb::object new_h = h.make(exchange), new_c = c.make(exchange);
  while (x.ndim < 3) x = x.expanded(0);
  // The one step's output is its h, which is read before it is written.
  const FloatView y{h.made.data, 3, {}, {0, network.outputs(), 1}};
  run_released(network, x, y, 0, h.made.data, c.made.data);
  return new_c ? nb::make_tuple(new_h, new_c) : nb::make_tuple(new_h);
}

nb::object run_tensor(const Affine& affine, nb::handle x_tensor) {
  const Exchange exchange(x_tensor);
  const FloatView x = exchange.view(x_tensor);
  if (x.ndim < 1 || x.shape[x.ndim - 1] != affine.inputs) return nb::none();
  FloatView y = x;
  y.shape[y.ndim - 1] = affine.map.outputs();
  nb::object result = exchange.make(y);
  {
    nb::gil_scoped_release released;
    affine.run(x.rows(), y.data);
  }
  return result;
}

nb::object look_up(nb::handle ids_tensor, nb::handle weight) {
  // Not through DLPack, which asks for a writable pointer: that casts suspicion on a linear layer tied to the weight.
  static const nb::handle pointer = PyUnicode_InternFromString("const_data_ptr"),
                          shape = PyUnicode_InternFromString("shape"),
                          contiguous = PyUnicode_InternFromString("is_contiguous"),
                          on_cpu = PyUnicode_InternFromString("is_cpu"),
                          itemsize = PyUnicode_InternFromString("itemsize");
  const nb::object sizes = weight.attr(shape);
  if (nb::len(sizes) != 2 || !nb::cast<bool>(weight.attr(on_cpu)) || !nb::cast<bool>(weight.attr(contiguous)()) ||
      nb::cast<Index>(weight.attr(itemsize)) != sizeof(float)) {
    return nb::none();
  }
  const Index entries = nb::cast<Index>(sizes[0]), width = nb::cast<Index>(sizes[1]);
  const auto table = nb::cast<std::uintptr_t>(weight.attr(pointer)());
  constexpr Index kMostFloats = 1 << 18;  // more is worth PyTorch's threads, and giving up the GIL
  const Exchange exchange(ids_tensor);
  Tensor ids;
  if (!table || !exchange.read(ids_tensor, kInt, 64, ids) || ids.ndim < 1 || ids.ndim > 2) return nb::none();
  const Index rows = ids.shape[0], columns = ids.ndim == 2 ? ids.shape[1] : 1;
  if (rows < 1 || columns < 1 || width < 1 || rows > kMostFloats / width / columns) return nb::none();
  FloatView y{nullptr, ids.ndim + 1, {rows, columns}};
  y.shape[ids.ndim] = width;
  nb::object result = exchange.make(y);
  const auto* first = reinterpret_cast<const std::int64_t*>(static_cast<const char*>(ids.data) + ids.byte_offset);
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      const std::int64_t id = first[row * ids.strides[0] + column * ids.strides[ids.ndim - 1]];
      if (id < 0 || id >= entries) return nb::none();
      std::copy_n(reinterpret_cast<const float*>(table) + id * width, width, y.data + (row * columns + column) * width);
    }
  }
  return result;
}

nb::object view_rows(nb::handle tensor) {
  const FloatView view = Exchange(tensor).view(tensor);
  if (!view.ndim || reinterpret_cast<std::uintptr_t>(view.data) % alignof(float)) return nb::none();
  std::size_t shape[3];
  std::int64_t strides[3];
  std::copy_n(view.shape, view.ndim, shape);
  std::copy_n(view.strides, view.ndim, strides);
  strides[view.ndim - 1] = 1;  // a lone feature may have any
  return nb::ndarray<nb::numpy, float>(view.data, view.ndim, shape, tensor, strides).cast(nb::rv_policy::reference);
}

}  // namespace leanlstm
