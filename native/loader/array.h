// The named arrays that a manifest refers to, and the one way in which the loader refuses something.
#pragma once

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

namespace leanlstm {

// Little-endian and row-major. It does not own its data, which need not be aligned.
struct Array {
  std::string name, dtype;  // the type as NumPy names it
  std::vector<Index> shape;
  const char* data;
  Index bytes;

  template <class T>
  T at(Index index) const {
    T value;
    std::memcpy(&value, data + index * sizeof(T), sizeof(T));
    return value;
  }
};

using Arrays = std::map<std::string, Array>;

// The bytes of an array of that type and shape; -1 if the type is unknown or the size absurd.
Index bytes_of(const std::string& dtype, const std::vector<Index>& shape);

inline std::string text_of(std::string text) { return text; }
inline std::string text_of(Index number) { return std::to_string(number); }
// As Python writes a tuple.
std::string text_of(const std::vector<Index>& shape);

template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  throw std::invalid_argument((text_of(pieces) + ...));
}

}  // namespace leanlstm
