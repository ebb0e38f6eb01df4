#include "loader/manifest.h"

#include <cfloat>
#include <cmath>

namespace leanlstm {
namespace {

constexpr char kUpgrade[] = "; a newer leanlstm may read it";
constexpr Index kMostSize = INT32_MAX, kLongestPhase = 1 << 24, kMostSpareLayers = 64;

// In the order of `Curve`, each with how many of alpha and beta it takes.
constexpr struct {
  const char* name;
  Index parameters;
} kCurves[] = {{"sigmoid", 0},         {"tanh", 0},       {"relu", 0},        {"affine", 2}, {"leakyrelu", 1},
               {"thresholdedrelu", 1}, {"scaledtanh", 2}, {"hardsigmoid", 2}, {"elu", 1},    {"softsign", 0},
               {"softplus", 0}};

std::string kind_of(const Json& entry, const char* what, Names known) {
  if (!entry.is_object() || !entry.contains("kind")) refuse("a ", what, " lacks the field 'kind'");
  for (const char* kind : known) {
    if (entry["kind"] == kind) return kind;
  }
  refuse("a ", what, " is of the unknown kind ", shown(entry["kind"]), kUpgrade);
}

const Json& list(const Json& value, const char* what) {
  if (!value.is_array()) refuse(what, " must be a list, not ", shown(value));
  return value;
}

bool flag(const Json& entry, const char* field) {
  if (!entry.contains(field)) return false;
  if (!entry[field].is_boolean()) refuse("the field '", field, "' must be true or false, not ", shown(entry[field]));
  return entry[field];
}

Index whole(const Json& entry, const char* field, Index least, Index most) {
  if (is_between(entry[field], least, most)) return entry[field];
  refuse("the field '", field, "' must be a whole number from ", least, " to ", most, ", not ", shown(entry[field]));
}

double number(const Json& entry, const char* field, const char* what, double least, double most = FLT_MAX) {
  const Json& value = entry[field];
  if (value.is_number() && least <= value.get<double>() && value.get<double>() <= most) return value;
  refuse("the field '", field, "' must be ", what, ", not ", shown(value));
}

Detector detector_of(const Json& entry) {
  check_fields(entry, "a detector", {"margin", "profile_steps", "stable_steps", "peak_steps", "peaks", "forced"},
               {"gate"});
  const auto steps = [&](const char* field) { return float(whole(entry, field, 1, kLongestPhase)); };
  const double margin = number(entry, "margin", "a finite number of at least 0", 0, DBL_MAX);
  const bool forced = !entry["forced"].is_null();
  return {margin > FLT_MAX ? INFINITY : float(margin),
          steps("profile_steps"),
          steps("stable_steps"),
          steps("peak_steps"),
          whole(entry, "peaks", 1, kTile),
          forced ? Index(std::nearbyint(number(entry, "forced", "a share from 0 to 1", 0, 1) * 65536)) : -1,
          entry.contains("gate") ? whole(entry, "gate", 0, kKinds[0].gates - 1) : -1};
}

Activation activation_of(const Json& entry) {
  check_fields(entry, "an activation", {"name", "alpha", "beta"});
  const auto parameter = [&](const char* field) { return float(number(entry, field, "finite in float32", -FLT_MAX)); };
  for (const auto& curve : kCurves) {
    if (entry["name"] != curve.name) continue;
    const Activation found{Curve(&curve - kCurves), parameter("alpha"), parameter("beta")};
    if (found.alpha && curve.parameters < 1) refuse(curve.name, " takes no alpha");
    if (found.beta && curve.parameters < 2) refuse(curve.name, " takes no beta");
    return found;
  }
  refuse("the activation ", shown(entry["name"]), " is not one of ONNX's", kUpgrade);
}

Variant variant_of(const Json& entry, const Kind& kind) {
  check_fields(entry, "a variant", {"activations", "coupled"}, {"clip", "peepholes"});
  const Json& activations = list(entry["activations"], "the activations");
  if (Index(activations.size()) != kind.activations) refuse("a variant needs ", kind.activations, " activation(s)");
  Variant variant{{}, INFINITY, nullptr, flag(entry, "coupled")};
  std::transform(activations.begin(), activations.end(), variant.activations, activation_of);
  if (!entry.value("clip", Json()).is_null()) variant.clip = number(entry, "clip", "positive and finite", DBL_TRUE_MIN);
  return variant;
}

const Kind& cell_kind(const Json& entry) {
  for (const Kind& kind : kKinds) {
    if (!entry.contains("kind") || entry["kind"] == kind.name) return kind;
  }
  refuse("a cell is of the unknown kind ", shown(entry["kind"]), kUpgrade);
}

class Reader {
 public:
  explicit Reader(const Arrays& arrays) : arrays_(arrays) {}

  stored::Affine affine(const Json& entry) const {
    check_fields(entry, "an affine part", {"kind", "map"}, {"bias", "preview", "units", "groups"});
    stored::Affine found{{}, {}, {}, 0, floats(entry, "bias", "a bias", 1), units(entry)};
    found.map = map(entry, "map", 0, &found.bands);
    if (entry.contains("groups")) found.groups = whole(entry, "groups", 1, found.map.outputs());
    if (entry.contains("preview")) {
      check_fields(entry["preview"], "a preview", {"map", "exact"});
      found.preview = map(entry["preview"], "map", 0);
      found.exact = whole(entry["preview"], "exact", 1, found.map.outputs());
    }
    return checked(found);
  }

  stored::Network network(const Json& entry) const {
    check_fields(entry, "a network", {"kind", "layers"}, {"repeats_output", "processing_order", "spare_layers"});
    stored::Network found{{},
                          flag(entry, "repeats_output"),
                          flag(entry, "processing_order"),
                          entry.contains("spare_layers") ? whole(entry, "spare_layers", 0, kMostSpareLayers) : 0};
    for (const Json& layer : list(entry["layers"], "the layers")) {
      found.layers.emplace_back();
      for (const Json& each : list(layer, "a layer")) found.layers.back().push_back(cell(each));
    }
    return checked(found);
  }

 private:
  template <class T>
  static T checked(T& value) {
    stored::check(value);
    return std::move(value);
  }

  // Null if the field is absent.
  const Array* array(const Json& entry, const char* field, const char* what, Names dtypes, Index dimensions) const {
    if (!entry.contains(field)) return nullptr;
    const Array& found = array_of(entry[field], arrays_);
    stored::check_values(found, what, dtypes, dimensions);
    return &found;
  }

  const Array* floats(const Json& entry, const char* field, const char* what, Index dimensions) const {
    return array(entry, field, what, {"float32"}, dimensions);
  }

  stored::Cell cell(const Json& entry) const {
    check_fields(
        entry, "a cell", {"input", "recurrent", "bias", "reverse"},
        {"kind", "recurrent_bias", "projection", "table", "gate", "gate_bias", "units", "variant", "fast_activations"});
    stored::Cell found{};
    const Kind& kind = *(found.kind = &cell_kind(entry));
    found.reverse = flag(entry, "reverse");
    found.fast_activations = flag(entry, "fast_activations");
    found.input = map(entry, "input", kind.gates);
    found.recurrent = map(entry, "recurrent", kind.gates);
    found.gate = map(entry, "gate", kind.gates);
    found.projection = map(entry, "projection", kind.gates);
    found.bias = floats(entry, "bias", "a bias", 1);
    found.recurrent_bias = floats(entry, "recurrent_bias", "a bias", 1);
    found.gate_bias = floats(entry, "gate_bias", "a bias", 1);
    found.table = floats(entry, "table", "a table", 2);
    found.units = units(entry);
    if (entry.contains("variant")) {
      found.variant = variant_of(entry["variant"], kind);
      found.peepholes = floats(entry["variant"], "peepholes", "the peepholes", 2);
    }
    return checked(found);
  }

  stored::Units units(const Json& owner) const {
    if (!owner.contains("units")) return {};
    const Json& entry = owner["units"];
    check_fields(entry, "the field 'units'", {"places", "width"});
    stored::Units found{array(entry, "places", "the places of units", {"int32"}, 1),
                        whole(entry, "width", 1, kMostSize)};
    return checked(found);
  }

  // Empty if the field is absent. `gates` are those of the cell that it is in. It may have `bands` only if those are
  // given.
  stored::Map map(const Json& owner, const char* field, Index gates, std::vector<stored::Band>* bands = nullptr) const {
    stored::Map found;
    if (!owner.contains(field)) return found;
    const Json& entries = list(owner[field], "a map");
    const Array* diagonals = nullptr;
    for (std::size_t at = 0; at < entries.size(); ++at) {
      const Json& entry = entries[at];
      const std::string kind = kind_of(
          entry, "factor", {"dense", "diagonal", "each_gate", "sparse", "int4", "dynamic", "two_planes", "banded"});
      if ((kind == "each_gate") != bool(diagonals) || (kind == "diagonal" && (at != 1 || entries.size() != 3))) {
        refuse("diagonals must stand between one dense factor and one that the gates share");
      }
      if (kind == "banded") {
        if (!bands || at + 1 != entries.size())
          refuse("only the last factor of a map that stands alone can have bands");
        found.factors.push_back(banded(entry, *bands));
        continue;
      }
      if (kind == "two_planes") {
        found.factors.push_back(two_planes(entry));
        continue;
      }
      if (kind == "diagonal") {
        check_fields(entry, "a diagonal factor", {"kind", "values"});
        diagonals = floats(entry, "values", "diagonals", 2);
        continue;
      }
      stored::Matrix matrix = kind == "int4" ? int4(entry) : kind == "sparse" ? sparse(entry, gates) : dense(entry);
      if (diagonals) {
        if (diagonals->shape != std::vector<Index>{gates, matrix.inputs}) {
          refuse("there must be a diagonal of ", matrix.inputs, " for each of ", gates, " gates, not ",
                 diagonals->shape);
        }
        matrix.form = Form::cp, matrix.gates = gates, matrix.diagonals = diagonals;
      }
      matrix.scales = floats(entry, "scales", "scales", 1);
      found.factors.push_back(checked(matrix));
    }
    return checked(found);
  }

  stored::Matrix weights(const Json& entry, Form form, Names dtypes) const {
    stored::Matrix found{};
    found.form = form;
    found.values = array(entry, "values", "weights", dtypes, form == Form::sparse ? 3 : 2);
    const std::string& dtype = found.values->dtype;
    found.precision = dtype == "float32"   ? Precision::float32
                      : dtype == "float16" ? Precision::float16
                      : dtype == "int16"   ? Precision::int16
                      : dtype == "int8"    ? Precision::int8
                                           : Precision::int4;
    found.rows = found.values->shape[0], found.inputs = found.values->shape[1];
    return found;
  }

  stored::Matrix dense(const Json& entry) const {
    const bool dynamic = entry["kind"] == "dynamic";
    dynamic ? check_fields(entry, "a dynamic factor", {"kind", "values", "scales", "detector"})
            : check_fields(entry, "a dense factor", {"kind", "values"}, {"scales"});
    stored::Matrix found = weights(entry, Form::dense, {"float32", "float16", "int8", "int16"});
    if (dynamic) found.detector = detector_of(entry["detector"]);
    return found;
  }

  stored::Matrix banded(const Json& entry, std::vector<stored::Band>& bands) const {
    check_fields(entry, "a banded factor", {"kind", "bands"});
    for (const Json& band : list(entry["bands"], "the bands")) {
      bands.empty() ? check_fields(band, "the first band", {"values"}, {"scales"})
                    : check_fields(band, "a band", {"values", "outputs"}, {"scales"});
      stored::Matrix matrix = weights(band, Form::dense, {"float32", "float16", "int8"});
      matrix.scales = floats(band, "scales", "scales", 1);
      bands.push_back({checked(matrix), array(band, "outputs", "the outputs of a band", {"int32"}, 1)});
    }
    if (bands.size() < 2) refuse("a banded factor needs at least two bands");
    stored::Matrix whole = bands[0].matrix;
    whole.inputs = bands.back().matrix.inputs;
    return whole;
  }

  stored::Matrix int4(const Json& entry) const {
    check_fields(entry, "an int4 factor", {"kind", "inputs", "values", "steps", "scales"});
    stored::Matrix found = weights(entry, Form::dense, {"uint8"});
    found.inputs = whole(entry, "inputs", 1, kMostSize);
    found.steps = array(entry, "steps", "steps", {"int8"}, 2);
    if (found.values->shape[1] != ceil_div(found.inputs, 2) ||
        found.steps->shape != std::vector<Index>{found.rows, found.groups()}) {
      refuse("an int4 factor needs a byte for two of its ", found.inputs, " inputs, and a step for ", kGroup);
    }
    return found;
  }

  stored::Matrix two_planes(const Json& entry) const {
    check_fields(entry, "a factor in two planes", {"kind", "base", "residual", "detector"});
    const auto plane = [&](const Json& own) {
      kind_of(own, "plane", {"int4"});
      stored::Matrix found = int4(own);
      found.scales = floats(own, "scales", "scales", 1);
      return checked(found);
    };
    stored::Matrix base = plane(entry["base"]), residual = plane(entry["residual"]);
    if (base.rows != residual.rows || base.inputs != residual.inputs) refuse("the two planes must be of one shape");
    base.detector = detector_of(entry["detector"]);
    base.residual = std::make_shared<const stored::Matrix>(residual);
    return base;
  }

  stored::Matrix sparse(const Json& entry, Index gates) const {
    check_fields(entry, "a sparse factor", {"kind", "shape", "gates", "values", "kept"}, {"scales"});
    const Json& sizes = entry["shape"];
    if (!sizes.is_array() || sizes.size() != 2 || !is_between(sizes[0], 1, kMostSize) ||
        !is_between(sizes[1], 1, kMostSize) || !entry["gates"].is_boolean()) {
      refuse("a sparse factor's 'shape' must be two positive numbers, and its 'gates' true or false");
    }
    if (entry["gates"] && !gates)
      refuse("a map that stands alone puts out no gates, but its last factor says otherwise");
    stored::Shape shape{{}, Form::sparse, sizes[0], sizes[1], entry["gates"] ? gates : 0};
    if (shape.gates && shape.rows % gates) refuse(shape.rows, " outputs are not ", gates, " gates of one width");
    const Array &bits = array_of(entry["kept"], arrays_), &values = array_of(entry["values"], arrays_);
    if (bits.dtype != "uint8" || bits.shape != std::vector<Index>{ceil_div(shape.strips() * shape.columns(), 8)}) {
      refuse("a sparse factor of shape ", shown(sizes), " needs a bit for each of ", shape.strips(), " x ",
             shape.columns(), " blocks");
    }
    shape.kept = reinterpret_cast<const std::uint8_t*>(bits.data);
    Index blocks = 0;
    for (Index bit = 0; bit < shape.strips() * shape.columns(); ++bit) blocks += shape.keeps(0, bit);
    if (values.shape != std::vector<Index>{blocks, kBlockOutputs, kBlockInputs / (values.dtype == "uint8" ? 2 : 1)}) {
      refuse("a sparse factor that keeps ", blocks, " blocks cannot have values of ", values.shape);
    }
    stored::Matrix found = weights(entry, Form::sparse, {"float32", "float16", "int8", "uint8"});
    shape.precision = found.precision;
    static_cast<stored::Shape&>(found) = shape;
    found.bits = &bits;
    return found;
  }

  const Arrays& arrays_;
};

}  // namespace

void check_fields(const Json& entry, const char* what, Names required, Names optional) {
  if (!entry.is_object()) refuse(what, " must be a JSON object, not ", entry.type_name());
  for (const auto& [field, value] : entry.get_ref<const Json::object_t&>()) {
    const auto is_it = [&field = field](const char* name) { return field == name; };
    if (std::none_of(required.begin(), required.end(), is_it) &&
        std::none_of(optional.begin(), optional.end(), is_it)) {
      refuse(what, " has the unknown field ", shown(field), kUpgrade);
    }
  }
  for (const char* field : required) {
    if (!entry.contains(field)) refuse(what, " lacks the field '", field, "'");
  }
}

const Array& array_of(const Json& name, const Arrays& arrays) {
  const auto found = name.is_string() ? arrays.find(name.get_ref<const std::string&>()) : arrays.end();
  if (found == arrays.end()) refuse("the manifest refers to a tensor ", shown(name), " that the file lacks");
  return found->second;
}

stored::Part part_of(const Json& entry, const Arrays& arrays) {
  if (kind_of(entry, "part", {"network", "affine"}) == "affine") return Reader(arrays).affine(entry);
  return Reader(arrays).network(entry);
}

}  // namespace leanlstm
