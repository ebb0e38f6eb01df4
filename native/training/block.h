// Memory that one training step leaves to the next. Fresh pages cost a short sequence up to a third of its time.
#pragma once

#include <utility>

#include "packer/memory.h"

namespace leanlstm {

// Floats from the start of a cache line, with any contents. One further line may be read.
class FloatBlock {
 public:
  FloatBlock() = default;
  FloatBlock(FloatBlock&& other) noexcept : pages_(std::exchange(other.pages_, {})) {}
  ~FloatBlock() { give_back(); }

  float* data() const { return pages_.data; }
  // The contents are lost when it grows.
  void reserve(Index count);

  struct Pages {
    Arena arena;
    float* data = nullptr;
    Index bytes = 0;
  };

 private:
  void give_back();

  Pages pages_;
};

}  // namespace leanlstm
