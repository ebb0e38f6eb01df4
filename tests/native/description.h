// Describes random weights as a file would, so that they reach the kernels through the real loader and packer.
#pragma once

#include "guarded.h"
#include "loader/manifest.h"
#include "packer/parts.h"
#include "weights.h"

namespace leanlstm::sweep {

// Owns the arrays that its entries name. They too end at guard pages.
class Description {
 public:
  // Each of these two returns the name of the new array.
  Json store(const char* dtype, std::vector<Index> shape, const void* data);
  Json floats(const Values& values, std::vector<Index> shape) { return store("float32", shape, values.data()); }
  // Adds the factor to a map: one entry, or two for the last of CP.
  void append(Json& map, const Weights& weights);

  // Packs into guarded memory, and checks that unpacking gives every array back.
  template <class Stored>
  auto packed(const Json& part, const Kernels& kernels) const {
    auto made = pack(std::get<Stored>(part_of(part, arrays)), kernels, 1, std::make_shared<Guarded>());
    check_unpacking(made.unpackings);
    return made;
  }

  Arrays arrays;

 private:
  Json values(const Weights& weights, const Values& values, std::vector<Index> shape);
  void check_unpacking(const std::map<std::string, Unpacking>& unpackings) const;

  Guarded memory_;
};

}  // namespace leanlstm::sweep
