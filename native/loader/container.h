// What model files and checkpoints share: safetensors with a version, a JSON manifest and a checksum.
#pragma once

#include <functional>
#include <memory>

#include "loader/array.h"

namespace leanlstm {

struct Format {
  std::string name;
  Index version;
  std::string writer, remedy;  // said of another program's file
};

// Fills as much of a buffer as it can, and returns that many bytes; 0 at the end.
using Source = std::function<Index(char* buffer, Index size)>;

// A whole file, checked. It is read and not mapped: a mapped file that another process truncates ends this one.
class Container {
 public:
  // Throws std::invalid_argument with the reason. Another kind of file is refused before much of it is read.
  Container(const Format& format, const Source& source);

  const std::string& manifest() const { return manifest_; }
  const Arrays& arrays() const { return arrays_; }
  const std::string& digest() const { return digest_; }

 private:
  std::string manifest_, digest_;
  Arrays arrays_;
  std::shared_ptr<char> data_;
};

// SHA-256 of the manifest and of every array's name, type, shape and bytes.
std::string checksum(const std::string& manifest, const Arrays& arrays);

}  // namespace leanlstm
