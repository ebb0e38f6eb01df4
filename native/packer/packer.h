// Lays stored arrays out as the kernels declare that they want them, and notes how to get each back.
// Packing loses nothing, so an engine keeps no other copy of its weights.
#pragma once

#include <functional>

#include "loader/parts.h"
#include "packer/memory.h"

namespace leanlstm {

// How to make one of the stored arrays again: each step writes a part of it.
struct Unpacking {
  using Steps = std::vector<std::function<void(char* data)>>;

  std::string dtype;
  std::vector<Index> shape;
  char padding = 0;  // what no step writes
  std::shared_ptr<Steps> steps = std::make_shared<Steps>();

  void write(char* data) const;
};

// Some of the `of` gates that a matrix puts out; by default all its outputs, which are no gates.
struct Gates {
  Index first = 0, count = 0, of = 0;

  static Gates all(Index gates) { return {0, gates, gates}; }
};

// Which output stands in each packed place; -1 for padding. The gates of every `layout.units` units lie together.
std::vector<Index> packed_order(Index outputs, Gates gates, const Layout& layout);

class Packer {
 public:
  // Without `memory` it only counts bytes, and every address that it gives is null.
  Packer(const Kernels& kernels, Memory* memory) : kernels_(kernels), memory_(memory) {}

  Factor factor(const stored::Matrix& matrix, Gates gates);
  // Of a dense matrix. Its other rows are unpacked as zeros.
  Factor some_rows(const stored::Matrix& matrix, const std::vector<Index>& rows);
  // The base of a dynamic factor, and what wide tiles add to it.
  std::pair<Factor, Factor> planes(const stored::Matrix& matrix, Gates gates);
  // A value for each of `outputs`, in packed order. `array` holds the last of them, or may be null; the others are 0.
  const float* vector(const Array* array, Index outputs, Gates gates);
  // Each row is padded to a multiple of `lanes`.
  const float* rows(const Array& array, Index lanes);
  RowMajor row_major(const stored::Matrix& matrix);
  // As it is stored.
  const char* copy(const Array& array);

  template <class T>
  T* zeros(Index count) {
    bytes += round_up(count * sizeof(T), kLine);
    return memory_ ? reinterpret_cast<T*>(memory_->take(count * sizeof(T))) : nullptr;
  }

  Index bytes = 0;
  std::map<std::string, Unpacking> unpackings;

 private:
  class Placement;
  using Order = std::function<std::vector<Index>()>;

  Placement place(const stored::Matrix& matrix, Precision precision, Gates gates);
  Factor placed(const stored::Matrix& matrix, const Placement& placement);
  Factor begin(const stored::Matrix& matrix, const Placement& placement);
  template <class Stored, class Packed = Stored>
  const Packed* as_stored(const stored::Matrix& matrix, const Placement& placement);
  template <class Level>
  char* integers(const Placement& placement, const Array* steps, const Level& level, Factor& factor);
  const char* steps(const Array& array, const Placement& placement);
  const float* padded_rows(const stored::Matrix& matrix, Index stride);
  // A float for each index that `order` gives, and zero for a negative one.
  float* gathered(const Array* array, const Order& order);
  void on_unpacking(const Array& array, std::function<void(char*)> step);
  void on_unpacking(const stored::Matrix& matrix, Placement placement,
                    std::function<void(const Placement&, char* values)> step);

  const Kernels& kernels_;
  Memory* memory_;
};

}  // namespace leanlstm
