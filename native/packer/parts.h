// From stored parts to ones that run.
#pragma once

#include "executor/affine.h"
#include "executor/network.h"
#include "packer/packer.h"

namespace leanlstm {

// A network or an affine map that owns its weights, and no longer needs the arrays that it came from.
template <class Runner>
struct Packed : Runner {
  std::shared_ptr<Memory> memory;
  Index bytes;
  std::map<std::string, Unpacking> unpackings;  // by the name of each stored array
};

Packed<Network> pack(const stored::Network& network, const Kernels& kernels, Index threads,
                     std::shared_ptr<Memory> memory = std::make_shared<Arena>());
Packed<Affine> pack(const stored::Affine& affine, const Kernels& kernels, Index threads,
                    std::shared_ptr<Memory> memory = std::make_shared<Arena>());

}  // namespace leanlstm
