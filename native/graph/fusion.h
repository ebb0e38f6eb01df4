// Runs consecutive element-wise operators on as many values as one pass, and as the epilogue of the layer before them.
#pragma once

#include <functional>

#include "executor/windows.h"
#include "graph/frame.h"

namespace leanlstm {

// Writes a layer's dense result, and hands each finished range of it to the epilogue.
using Producer = std::function<void(const Frame&, float* result, const Epilogue&)>;

class FusedStep {
 public:
  // `result` is that of the producer, if there is one, and otherwise only gives the size.
  FusedStep(const Kernels& kernels, Index threads, const Tensor& result, Producer producer = {});

  // Whether an operator on these, which have the shape of its dense result, can run block by block with the others.
  bool takes(const Tensor& a, const Tensor& b) const;
  void add(Elementwise op, const Tensor& a, const Tensor& b, const Tensor& result);
  // Keeps out of memory the results that nothing else reads, and returns their buffers.
  std::vector<Index> keep_in_cache(const std::function<bool(Index buffer)>& is_read_later);

  void operator()(const Frame& frame) const;

 private:
  static constexpr int kInMemory = -1;

  // Its place is a slot of the block's scratch, or else in memory.
  struct Value {
    Address address;
    int slot = kInMemory;
  };

  struct Instruction {
    Elementwise op;
    Runs<2> runs;
    Value a, b, result;
  };

  bool makes(Index buffer) const;
  void run(const Frame& frame, Index first, Index end) const;

  const Kernels& kernels_;
  const Index threads_, size_;
  const Producer producer_;
  Address produced_;
  std::vector<Instruction> instructions_;
};

}  // namespace leanlstm
