#include "loader/model.h"

#include "loader/manifest.h"

namespace leanlstm {
namespace {

const Format kModel{"leanlstm", 1, "leanlstm",
                    "load it into its model, then use leanlstm.accelerate and leanlstm.save"};

constexpr double kFreeBytes = 1 << 30;
constexpr Index kMostGrowth = 200;   // int4 at a density of 1% grows about 150-fold
constexpr Index kEntryBytes = 1024;  // what every value of the manifest counts for, since each takes time to build
constexpr Index kMostWidth = 1 << 20;

std::string with_commas(std::string digits) {
  for (Index at = Index(digits.size()) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

const Array* named_by(const Json& name, const Arrays& arrays) {
  const auto found = name.is_string() ? arrays.find(name.get_ref<const std::string&>()) : arrays.end();
  return found == arrays.end() ? nullptr : &found->second;
}

// The zeros of a sparse factor, and the results of a table.
double unstored_bytes(const Json& entry, const Arrays& arrays) {
  const auto field = [&](const char* key) { return entry.contains(key) ? named_by(entry[key], arrays) : nullptr; };
  if (entry.contains("width") && entry["width"].is_number_integer() && entry["width"].get<double>() > kMostWidth) {
    refuse("it has a layer of ", with_commas(entry["width"].dump()), " units, and the limit is ",
           with_commas(text_of(kMostWidth)));
  }
  const Array *bits = field("kept"), *table = field("table"), *bias = field("bias");
  const double zeros = bits ? 8.0 * bits->bytes * kBlockOutputs * kBlockInputs * sizeof(float) : 0;
  return zeros + (table && bias && !table->shape.empty() ? double(table->shape[0]) * bias->bytes : 0);
}

// What is malformed it leaves for the reader of parts to name.
void check_growth(const Json& manifest, const Arrays& arrays) {
  Index stored = 0;
  for (const auto& [name, array] : arrays) stored += array.bytes;
  double room = kFreeBytes + double(kMostGrowth) * stored;
  std::vector<const Json*> waiting{&manifest["parts"], &manifest["tensors"]};
  while (!waiting.empty() && room >= 0) {
    const Json& entry = *waiting.back();
    waiting.pop_back();
    if (const Array* array = named_by(entry, arrays)) room -= array->bytes;
    if (!entry.is_structured()) continue;
    room -= kEntryBytes * entry.size() + unstored_bytes(entry, arrays);
    for (const Json& inner : entry) waiting.push_back(&inner);
  }
  if (room >= 0) return;
  refuse("its ", with_commas(text_of(stored)), " bytes of weights would unfold to more than 1 GiB and ", kMostGrowth,
         " times their size, which is the limit");
}

Json parse_manifest(std::string_view text) {
  Json manifest = parse_json(text);
  if (manifest.is_discarded()) refuse("it is damaged: its manifest is not JSON");
  check_fields(manifest, "the manifest", {"parts", "tensors", "notes"});
  for (const char* section : {"parts", "tensors", "notes"}) {
    if (!manifest[section].is_object()) refuse("the manifest's '", section, "' must be a JSON object");
  }
  return manifest;
}

}  // namespace

ModelFile::ModelFile(const Source& source) : Container(kModel, source) {
  const Json entries = parse_manifest(manifest());
  check_growth(entries, arrays());
  for (const auto& [name, entry] : entries["parts"].get_ref<const Json::object_t&>()) {
    try {
      parts_.emplace(name, part_of(entry, arrays()));
    } catch (const std::invalid_argument& error) {
      refuse("in part ", shown(name), ", ", error.what());
    }
  }
  for (const Json& name : entries["tensors"]) array_of(name, arrays());
}

const stored::Part& ModelFile::part(std::string_view name) const { return parts_.at(parse_json(name)); }

stored::Part read_part(std::string_view entry, const Arrays& arrays) { return part_of(parse_json(entry), arrays); }

void check_limits(std::string_view manifest, const Arrays& arrays) { check_growth(parse_manifest(manifest), arrays); }

}  // namespace leanlstm
