// Views of the arrays that Python hands over. Python has checked them already, or will when a call declines them; the
// checks here are what keeps a mistake from touching memory that is not the array's.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <initializer_list>

#include "executor/affine.h"

namespace leanlstm {

// Up to three dimensions of float32, or none if `ndim` is 0. Strides are in floats.
struct FloatView {
  float* data = nullptr;
  int ndim = 0;
  Index shape[3] = {}, strides[3] = {};

  bool has_shape(std::initializer_list<Index> wanted) const {
    return ndim == int(wanted.size()) && std::equal(wanted.begin(), wanted.end(), shape);
  }

  bool has_adjacent_features() const { return ndim > 0 && (shape[ndim - 1] == 1 || strides[ndim - 1] == 1); }

  Index size() const {
    Index count = 1;
    for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
    return count;
  }

  bool is_contiguous() const {
    if (size() == 0) return true;
    for (Index axis = ndim - 1, expected = 1; axis >= 0; expected *= shape[axis--]) {
      if (shape[axis] > 1 && strides[axis] != expected) return false;
    }
    return true;
  }

  // With a new axis of length 1.
  FloatView expanded(int axis) const {
    if (ndim == 0 || ndim == 3) return {};
    FloatView view = *this;
    for (int moved = view.ndim++; moved > axis; --moved) {
      view.shape[moved] = shape[moved - 1];
      view.strides[moved] = strides[moved - 1];
    }
    view.shape[axis] = 1;
    return view;
  }

  // All axes but the last, as rows.
  Rows rows() const {
    FloatView grid = *this;
    while (grid.ndim < 3) grid = grid.expanded(0);
    return {data, grid.shape[0], grid.shape[1], grid.strides[0], grid.strides[1]};
  }
};

// Holds a NumPy array through the buffer protocol, which costs a fraction of what nanobind's ndarray does.
class HeldArray {
 public:
  HeldArray(nanobind::handle array, bool writable) {
    held_ =
        !array.is_none() && PyObject_GetBuffer(array.ptr(), &buffer_, writable ? PyBUF_RECORDS : PyBUF_RECORDS_RO) == 0;
    if (!held_) PyErr_Clear();
  }
  ~HeldArray() {
    if (held_) PyBuffer_Release(&buffer_);
  }
  HeldArray(const HeldArray&) = delete;
  HeldArray& operator=(const HeldArray&) = delete;

  FloatView floats() const {
    // NumPy spells an unaligned or byte-swapped float otherwise.
    if (!held_ || std::strcmp(buffer_.format, "f") != 0 || buffer_.ndim > 3) return {};
    FloatView view{static_cast<float*>(buffer_.buf), buffer_.ndim};
    for (int axis = 0; axis < view.ndim; ++axis) {
      view.shape[axis] = buffer_.shape[axis];
      view.strides[axis] = buffer_.strides[axis] / Index(sizeof(float));
    }
    return view;
  }

  // Null unless it is `count` adjacent values of T's size.
  template <class T>
  const T* values(Index count) const {
    const bool fits = held_ && buffer_.itemsize == sizeof(T) && buffer_.len == count * Index(sizeof(T));
    return fits && PyBuffer_IsContiguous(&buffer_, 'C') ? static_cast<const T*>(buffer_.buf) : nullptr;
  }

  Index length() const { return held_ && buffer_.ndim > 0 ? buffer_.shape[0] : 0; }

 private:
  Py_buffer buffer_;
  bool held_;
};

}  // namespace leanlstm
