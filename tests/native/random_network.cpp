#include "random_network.h"

namespace leanlstm::sweep {
namespace {

struct Builder {
  Random& random;
  Description& description;
  const Kind& kind;
  const Index hidden;
  const bool integers;

  Json vector(Index count) { return description.floats(random.values(count), {count}); }

  // It goes on from the factors in `map`.
  Json chain(Index inputs, Index outputs, Index gates, Json map = Json::array()) {
    for (Index left = random.pick({1, 1, 2, 3}); left > 0; --left) {
      const Index width = left == 1 ? outputs : random.size(20);
      const auto precision = Precision(random.between(0, integers ? 3 : 1));
      Weights weights = random_weights(random, precision, inputs, width, left == 1 ? gates : 0);
      if (weights.form == Form::cp && map.size() != 1)
        weights = random_weights(random, precision, Form::dense, inputs, width, gates);
      description.append(map, weights);
      inputs = width;
    }
    return map;
  }

  // The gates stay bounded, or the state would magnify every difference in rounding.
  Json variant(Index units) {
    const Json curves = Json::parse(R"([["sigmoid", 0, 0], ["hardsigmoid", 0.2, 0.5], ["tanh", 0, 0], ["relu", 0, 0],
        ["affine", 0.02, 0.5], ["leakyrelu", 0.02, 0], ["thresholdedrelu", 0.02, 0], ["scaledtanh", 0.02, 0.5],
        ["elu", 0.02, 0], ["softsign", 0, 0], ["softplus", 0, 0]])");
    Json entry{{"coupled", kind.has_c && random.one_in(2)}};
    for (Index at = 0; at < kind.activations; ++at) {
      const Json& curve = curves[random.between(0, at == 0 && kind.gates > 1 ? 1 : curves.size() - 1)];
      entry["activations"].push_back({{"name", curve[0]}, {"alpha", curve[1]}, {"beta", curve[2]}});
    }
    if (random.one_in(2)) entry["clip"] = 1.5;
    if (kind.has_c && random.one_in(2)) entry["peepholes"] = description.floats(random.values(3 * units), {3, units});
    return entry;
  }

  Json dynamic(Index inputs, Index outputs, Json map) {
    if (random.one_in(2)) {
      Weights weights = random_weights(random, Precision::int8, Form::dense, inputs, outputs, kind.gates);
      for (float& value : weights.values) value = std::min(value, 119.0f);
      description.append(map, weights);
      map.back()["kind"] = "dynamic";
    } else {
      Json planes = Json::array();
      while (planes.size() < 2) {
        description.append(planes, random_weights(random, Precision::int4, Form::dense, inputs, outputs, kind.gates));
      }
      map.push_back({{"kind", "two_planes"}, {"base", planes[0]}, {"residual", planes[1]}});
    }
    map.back()["detector"] = {{"margin", 0.1},     {"profile_steps", 2},
                              {"stable_steps", 3}, {"peak_steps", 2},
                              {"peaks", 4},        {"forced", random.one_in(2) ? Json(0.5) : Json()}};
    if (map.back().contains("residual") && random.one_in(2)) map.back()["detector"]["gate"] = random.between(0, 3);
    return map;
  }

  Json units_of(Index units) {
    std::vector<std::int32_t> spread;
    for (Index unit = 0; unit < units; ++unit) spread.push_back((unit + 1) * hidden / units - 1);
    return {{"places", description.store("int32", {units}, spread.data())}, {"width", hidden}};
  }

  // Its input map begins with the factors `taken`, and its recurrent map with those `given`. `inputs` and `fed` are
  // what the rest of each reads.
  Json cell(Index inputs, Index fed, Index units, Index projected, const Json& taken, const Json& given) {
    const bool deep = kind.has_c && random.one_in(5);
    const Index sums = kind.gates * (deep ? random.size(10) : units), gates = deep ? 0 : kind.gates;
    Json cell{{"kind", kind.name}, {"input", chain(inputs, sums, gates, taken)}, {"bias", vector(sums)}};
    const bool is_dynamic = integers && kind.has_c && !deep && random.one_in(4);
    cell["recurrent"] = is_dynamic ? dynamic(fed, sums, given) : chain(fed, sums, gates, given);
    if (kind.has_recurrent_bias) cell["recurrent_bias"] = vector(units);
    if (deep)
      cell["gate"] = chain(sums, kind.gates * units, kind.gates), cell["gate_bias"] = vector(kind.gates * units);
    if (projected) cell["projection"] = chain(units, projected, 0);
    if (random.one_in(3)) cell["variant"] = variant(units);
    if (!cell.contains("variant")) cell["fast_activations"] = integers && random.one_in(2);
    if (units < hidden) cell["units"] = units_of(units);
    return cell;
  }
};

}  // namespace

Json random_network(Random& random, Description& description, Index inputs, Index hidden, bool integers,
                    const Values& table) {
  const Kind& kind = kKinds[random.one_in(3) ? 0 : random.between(0, kKindCount - 1)];
  const Index layers = random.between(1, 2), directions = random.pick({1, 1, 2});
  const Index projected = kind.has_c && random.one_in(4) ? random.size(hidden) : 0;
  Builder builder{random, description, kind, hidden, integers};
  Json network{{"kind", "network"}, {"spare_layers", random.pick({0, 0, 1})}}, taken = Json::array();
  for (Index layer = 0; layer < layers; ++layer) {
    const Index units = !projected && random.one_in(3) ? random.size(hidden) : hidden;
    Index fed = projected ? projected : units;
    Json given = Json::array(), cells = Json::array();
    if (directions == 1 && layer + 1 < layers && random.one_in(2)) {  // one projection of h serves two maps
      const Index outputs = std::exchange(fed, random.size(20));
      description.append(given,
                         random_weights(random, Precision(random.between(0, integers ? 3 : 1)), outputs, fed, 0));
    }
    for (Index direction = 0; direction < directions; ++direction) {
      Json& cell = cells.emplace_back(builder.cell(inputs, fed, units, projected, taken, given));
      cell["reverse"] = direction == 1;
      if (layer == 0 && !table.empty())
        cell["table"] = description.floats(table, {Index(table.size()) / inputs, inputs});
    }
    network["layers"].push_back(cells);
    inputs = directions * fed, taken = given;
  }
  return network;
}

void draw_schedule(Random random, Network& network) {
  network.parallel_rows = 1;
  network.span_rows = random.pick({1, 8, 1000});
  for (std::vector<Cell>& layer : network.layers) {
    for (Cell& cell : layer) {
      cell.chunk_rows = random.pick({1, 16, 200});
      cell.max_slices = random.pick({1, 4, 4});
      cell.thread_rows = random.pick({2, 200});
    }
  }
}

}  // namespace leanlstm::sweep
