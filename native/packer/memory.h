// Where packed weights live.
#pragma once

#include <memory>

#include "kernels.h"

namespace leanlstm {

// The packer says how much it needs in all, and then takes that piece by piece.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual void reserve(Index bytes) = 0;
  // Zeros. Each piece counts as a whole number of cache lines.
  virtual char* take(Index bytes) = 0;
};

// One aligned block. It has huge pages where they are whole: they spare TLB misses, and spread weights evenly over the
// sets of L2.
class Arena : public Memory {
 public:
  void reserve(Index bytes) override;
  char* take(Index bytes) override;

 private:
  std::shared_ptr<void> block_;
  char* next_ = nullptr;
};

}  // namespace leanlstm
