// SHA-256 (FIPS 180-4). It is written out here so that loading a model needs nothing but the C++ runtime.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace leanlstm {

class Sha256 {
 public:
  Sha256();
  void add(std::string_view bytes);
  // In lower-case hexadecimal. Nothing may be added afterwards.
  std::string finish();

 private:
  void compress(const char* block);

  std::uint32_t state_[8];
  std::uint64_t length_ = 0;
  char waiting_[64];
};

}  // namespace leanlstm
