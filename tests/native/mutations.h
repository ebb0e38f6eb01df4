// Changes a manifest at random, and seals it into a file whose checksum is right.
#pragma once

#include "loader/container.h"
#include "loader/json.h"
#include "random.h"

namespace leanlstm::sweep {

inline void collect(Json& value, std::vector<Json*>& found) {
  found.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) collect(inner, found);
}

// Puts another of its values, or an odd one, in the place of one; or drops a field or an item.
inline void change(Random& random, Json& tree) {
  static const Json kOdd = Json::parse(R"([null, true, false, 0, 1, -1, 2, 3, 17, 0.5, 1e300, 2147483647,
      18446744073709551615, "", "dense", "sparse", "int4", "each_gate", "gru", "lstm", "banded", "U8", [], {}, [[]], [1, 1]])");
  std::vector<Json*> values;
  collect(tree, values);
  const auto any = [&]() -> Json& { return *values[random.between(0, values.size() - 1)]; };
  Json& target = any();
  if (target.is_structured() && !target.empty() && random.one_in(2)) {
    target.erase(std::next(target.begin(), random.between(0, target.size() - 1)));
  } else {
    target = Json(random.one_in(2) ? any() : kOdd[random.between(0, kOdd.size() - 1)]);
  }
}

inline std::string sealed(Random& random, const Json& manifest, const Arrays& arrays, bool change_header) {
  const std::map<std::string, std::string> types{{"float32", "F32"}, {"float16", "F16"}, {"int8", "I8"},
                                                 {"uint8", "U8"},    {"int32", "I32"},   {"int64", "I64"}};
  Json header;
  std::string data;
  header["__metadata__"] = {{"format", "leanlstm"}, {"version", "1"}, {"manifest", manifest.dump()}};
  header["__metadata__"]["sha256"] = checksum(manifest.dump(), arrays);
  for (const auto& [name, array] : arrays) {
    header[name] = {{"dtype", types.at(array.dtype)}, {"shape", array.shape}};
    header[name]["data_offsets"] = {data.size(), data.size() + array.bytes};
    data.append(array.data, array.bytes);
  }
  if (change_header) change(random, header);
  const std::string text = header.dump();
  const std::uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text + data;
}

}  // namespace leanlstm::sweep
