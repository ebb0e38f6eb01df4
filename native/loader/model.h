// Reads a model file, or one part that Python describes as a file would.
#pragma once

#include <string_view>

#include "loader/container.h"
#include "loader/parts.h"

namespace leanlstm {

// A model file that has passed every check. Its parts refer to the arrays that it owns.
class ModelFile : public Container {
 public:
  // Throws std::invalid_argument with the reason.
  explicit ModelFile(const Source& source);
  ModelFile(const ModelFile&) = delete;

  const std::map<std::string, stored::Part>& parts() const { return parts_; }
  // `name` is JSON, in which any of Python's strings can be written.
  const stored::Part& part(std::string_view name) const;

 private:
  std::map<std::string, stored::Part> parts_;
};

// `entry` is the JSON of one part of a manifest.
stored::Part read_part(std::string_view entry, const Arrays& arrays);

// Refuses a manifest that asks for far more memory or time than its arrays account for. It reads no value.
void check_limits(std::string_view manifest, const Arrays& arrays);

}  // namespace leanlstm
