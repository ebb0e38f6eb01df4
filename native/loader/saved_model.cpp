#include "loader/saved_model.h"

#include "loader/manifest.h"
#include "loader/model.h"

namespace leanlstm {
namespace {

Index port_named(const std::vector<Port>& ports, const Json& name) {
  const auto found = std::find_if(ports.begin(), ports.end(), [&](const Port& port) { return name == port.name; });
  if (found == ports.end()) refuse("its state names ", shown(name), ", which the graph lacks");
  return found - ports.begin();
}

std::vector<Index> state_of(const Json& pairs, const Graph& graph) {
  if (!pairs.is_object()) refuse("its state must be a JSON object");
  std::vector<Index> state(graph.inputs.size(), kAbsent);
  for (const auto& [name, fed] : pairs.get_ref<const Json::object_t&>()) {
    const Index output = port_named(graph.outputs, name), input = port_named(graph.inputs, fed);
    if (state[input] != kAbsent || graph.inputs[input].element != graph.outputs[output].element) {
      refuse("its state must pair each output with one input of its type");
    }
    state[input] = output;
  }
  return state;
}

// Nothing unpacks a part that was loaded here.
template <class Runner>
const Runner* kept(Packed<Runner> packed, std::deque<Packed<Runner>>& all) {
  packed.unpackings.clear();
  return &all.emplace_back(std::move(packed));
}

}  // namespace

SavedModel::SavedModel(const Source& source, const Kernels& kernels, Index threads) {
  const ModelFile file(source);
  digest_ = file.digest();
  Json manifest = parse_json(file.manifest());
  Json& notes = manifest["notes"];
  if (!notes.contains("graph")) {
    refuse("it was saved from a session, a PyTorch model or an Engine; save a leanlstm.Model of that in its place");
  }
  Arrays constants;
  for (const auto& [name, array] : manifest["tensors"].get_ref<Json::object_t&>()) {
    constants.emplace(name, array_of(array, file.arrays()));
  }
  const Graph& graph = graph_.emplace(graph_of(notes["graph"], constants));
  state_ = state_of(notes["state"], graph);

  std::vector<Runner> runners;
  std::map<std::string, Runner> done;  // by description, as one part may go by several names
  for (const Json& name : notes["graph"]["parts"]) {
    const auto part = name.is_string() ? file.parts().find(name) : file.parts().end();
    if (part == file.parts().end()) refuse("the graph lacks its part ", shown(name));
    const auto [known, is_new] = done.try_emplace(manifest["parts"][part->first].dump());
    const auto* network = std::get_if<stored::Network>(&part->second);
    if (network && (network->repeats_output || network->processing_order)) {
      refuse("a network in a graph must have zeros on masked steps, and its outputs in order");
    }
    if (is_new && network) known->second = kept(pack(*network, kernels, threads), networks_);
    if (is_new && !network)
      known->second = kept(pack(std::get<stored::Affine>(part->second), kernels, threads), affines_);
    runners.push_back(known->second);
  }
  model_.emplace(graph, std::move(runners), kernels);
}

Source source_of(std::string_view bytes) {
  return [bytes](char* buffer, Index size) mutable {
    const Index count = bytes.copy(buffer, size);
    bytes.remove_prefix(count);
    return count;
  };
}

}  // namespace leanlstm
