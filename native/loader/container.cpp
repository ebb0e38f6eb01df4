#include "loader/container.h"

#include <algorithm>
#include <cstdlib>

#include "loader/json.h"
#include "loader/sha256.h"

namespace leanlstm {
namespace {

constexpr Index kSizeBytes = 8;                // a safetensors file opens with the size of its JSON header
constexpr Index kMostHeaderBytes = 100000000;  // safetensors' own limit
constexpr Index kMostBytes = Index(1) << 60, kFirstRead = 1 << 20;

constexpr struct {
  const char *stored, *name;
  Index bytes;
} kTypes[] = {{"BOOL", "bool", 1}, {"F16", "float16", 2}, {"F32", "float32", 4}, {"F64", "float64", 8},
              {"I8", "int8", 1},   {"I16", "int16", 2},   {"I32", "int32", 4},   {"I64", "int64", 8},
              {"U8", "uint8", 1},  {"U16", "uint16", 2},  {"U32", "uint32", 4},  {"U64", "uint64", 8}};

struct Bytes {
  std::shared_ptr<char> data;
  Index size;

  std::string_view text() const { return {data.get(), std::size_t(size)}; }
};

// `start`, and then as much as there is, up to `most` bytes. Memory follows what arrives, and not what a header claims.
Bytes read(const Source& source, Index most, std::string_view start = {}) {
  std::unique_ptr<char, decltype(&std::free)> data(nullptr, std::free);
  Index size = start.size();
  for (Index room = 0, arrived = 1; arrived && (size < most || !data); size += arrived) {
    if (size >= room) {
      room = std::min(most, std::max(kFirstRead, 2 * room));
      char* larger = static_cast<char*>(std::realloc(data.get(), room));
      if (!larger) throw std::bad_alloc();
      data.release();
      data.reset(larger);
      std::copy(start.begin(), start.end(), larger);
    }
    arrived = size < room ? source(data.get() + size, room - size) : 0;
  }
  return {std::move(data), size};
}

Index header_size(const Format& format, std::string_view start) {
  std::uint64_t size = 0;
  if (Index(start.size()) > kSizeBytes && start[kSizeBytes] == '{') std::memcpy(&size, start.data(), kSizeBytes);
  if (0 < size && size <= kMostHeaderBytes) return size;
  if (start.empty()) refuse("it is empty");
  const bool pickle = start.size() > 1 && start[0] == '\x80' && 2 <= start[1] && start[1] <= 5;
  if (pickle || start.substr(0, 4) == "PK\x03\x04") {
    refuse("it is a pickle or a zip archive, as torch.save writes, and to open one can run code; ", format.remedy);
  }
  refuse("it is not a safetensors file, or its start is damaged");
}

void check_metadata(const Format& format, Json& metadata) {
  if (!metadata.is_object() || metadata["format"] != format.name) {
    refuse("it is a safetensors file, but not one that ", format.writer, " wrote; ", format.remedy);
  }
  const std::string version = metadata["version"].is_string() ? metadata["version"] : "";
  const double number = version.find_first_not_of("0123456789") == version.npos ? std::atof(version.c_str()) : 0;
  if (number < 1) refuse("it is damaged: its format version is ", shown(metadata["version"]));
  if (number > format.version) {
    refuse("it has format version ", version, ", newer than version ", format.version, "; upgrade leanlstm");
  }
  for (const char* key : {"manifest", "sha256"}) {
    if (!metadata[key].is_string()) refuse("it is damaged: its header lacks '", key, "'");
  }
}

[[noreturn]] void refuse_damage(const std::string& what) { refuse("it is damaged or cut short (", what, ")"); }

// Fills in all of `array` but its data, and returns where that begins.
Index describe(Json& entry, Array& array) {
  const auto are_sizes = [](const Json& list) {
    return list.is_array() &&
           std::all_of(list.begin(), list.end(), [](const Json& each) { return is_between(each, 0, kMostBytes); });
  };
  if (entry.is_object() && are_sizes(entry["shape"]) && are_sizes(entry["data_offsets"]) &&
      entry["data_offsets"].size() == 2) {
    for (const auto& type : kTypes) {
      if (entry["dtype"] == type.stored) array.dtype = type.name;
    }
    array.shape = entry["shape"].get<std::vector<Index>>();
    array.bytes = bytes_of(array.dtype, array.shape);
    const Index first = entry["data_offsets"][0], end = entry["data_offsets"][1];
    if (array.bytes >= 0 && array.bytes == end - first) return first;
  }
  refuse_damage("the tensor " + shown(array.name) + " has no valid type, shape and place");
}

}  // namespace

Index bytes_of(const std::string& dtype, const std::vector<Index>& shape) {
  const auto type = std::find_if(std::begin(kTypes), std::end(kTypes), [&](auto& each) { return dtype == each.name; });
  if (type == std::end(kTypes)) return -1;
  Index bytes = type->bytes;
  for (Index size : shape) {
    if (size < 0 || size > kMostBytes / bytes) return -1;
    bytes *= std::max<Index>(size, 1);
  }
  return std::count(shape.begin(), shape.end(), 0) ? 0 : bytes;
}

std::string text_of(const std::vector<Index>& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + text_of(size);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

Container::Container(const Format& format, const Source& source) {
  const Index size = header_size(format, read(source, kSizeBytes + 1).text());
  const Bytes text = read(source, size, "{");
  Json header = parse_json(text.text());
  if (text.size < size || !header.is_object()) refuse("its header is damaged or cut short");
  Json metadata = std::move(header["__metadata__"]);
  header.erase("__metadata__");
  check_metadata(format, metadata);
  manifest_ = metadata["manifest"];

  std::multimap<std::pair<Index, Index>, Array*> by_place;
  for (auto& [name, entry] : header.get_ref<Json::object_t&>()) {
    Array& array = arrays_[name];
    array.name = name;
    const Index first = describe(entry, array);
    by_place.insert({{first, array.bytes}, &array});
  }
  Index end = 0;
  for (const auto& [place, array] : by_place) {
    if (place.first != end) refuse_damage("the tensor " + shown(array->name) + " does not follow the one before it");
    end += array->bytes;
  }
  const Bytes data = read(source, end + 1);
  if (data.size != end) refuse_damage("its tensors take " + text_of(end) + " bytes, which is not its size");
  data_ = data.data;
  for (const auto& [place, array] : by_place) array->data = data_.get() + place.first;
  if (metadata["sha256"] != (digest_ = checksum(manifest_, arrays_))) {
    refuse("it is damaged: its checksum does not match its contents");
  }
}

std::string checksum(const std::string& manifest, const Arrays& arrays) {
  Sha256 digest;
  const auto add = [&](std::string_view piece) {
    const std::uint64_t size = piece.size();  // so that no byte can move from one piece to the next
    digest.add({reinterpret_cast<const char*>(&size), sizeof size});
    digest.add(piece);
  };
  add(manifest);
  for (const auto& [name, array] : arrays) {
    std::string shape;
    for (Index size : array.shape) shape += (shape.empty() ? "" : ",") + text_of(size);
    for (const std::string& piece : {name, array.dtype, shape}) add(piece);
    add({array.data, std::size_t(array.bytes)});
  }
  return digest.finish();
}

}  // namespace leanlstm
