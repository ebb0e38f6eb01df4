// The C interface: streams on threads of their own, and saved models that were changed at random.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <sstream>

#include "cases.h"
#include "dispatch.h"
#include "leanlstm.h"
#include "loader/model.h"
#include "loader/saved_model.h"
#include "mutations.h"
#include "random_network.h"

#ifdef _WIN32
static void* allocate(std::size_t bytes, std::size_t alignment) { return _aligned_malloc(bytes, alignment); }
static void release(void* memory) { _aligned_free(memory); }
#else
static void* allocate(std::size_t bytes, std::size_t alignment) {
  void* memory;
  return posix_memalign(&memory, alignment, bytes) ? nullptr : memory;
}
static void release(void* memory) { std::free(memory); }
#endif

// A changed model may rightly ask for gigabytes, which would take minutes to fill. It runs out of memory instead.
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* memory = bytes > 1 << 26 ? nullptr : allocate(bytes, std::size_t(alignment));
  if (!memory) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory, std::align_val_t) noexcept { release(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { release(memory); }

namespace leanlstm::sweep {
namespace {

constexpr Index kStreams = 8, kCalls = 3, kModelChanges = 12;

using LoadedModel = std::unique_ptr<leanlstm_model, decltype(&leanlstm_model_free)>;
using OpenStream = std::unique_ptr<leanlstm_stream, decltype(&leanlstm_stream_free)>;

void succeed(leanlstm_status status) {
  if (status != LEANLSTM_OK) throw std::runtime_error(leanlstm_error_message());
}

bool accepted(leanlstm_status status, leanlstm_status refusal) {
  if (status != refusal && status != LEANLSTM_OUT_OF_MEMORY) succeed(status);
  return status == LEANLSTM_OK;
}

// Null if the file is refused.
LoadedModel loaded(const std::string& content) {
  leanlstm_model* model;
  accepted(leanlstm_load_bytes(content.data(), content.size(), &model), LEANLSTM_INVALID_FILE);
  return {model, leanlstm_model_free};
}

std::string bytes_in(const std::vector<leanlstm_tensor>& outputs, Index rows = 1, Index row = 0) {
  std::string bytes;
  for (const leanlstm_tensor& each : outputs) {
    const Index size = checked_size({each.shape, each.shape + each.rank}) / rows;
    const Index count = size * bytes_of(Element(each.type - LEANLSTM_FLOAT32));
    bytes.append(static_cast<const char*>(each.data) + row * count, count);
  }
  return bytes;
}

// Streams that go on from this one's state, all in one call, each give what it gives next.
std::vector<std::string> stepped(const leanlstm_model* model, const leanlstm_stream* stream,
                                 const std::vector<leanlstm_tensor>& inputs) {
  std::vector<leanlstm_tensor> state(inputs.size()), outputs(leanlstm_output_count(model));
  std::vector<OpenStream> owners;
  leanlstm_stream* streams[kCalls];
  succeed(leanlstm_stream_state(stream, state.data(), state.size()));
  for (leanlstm_stream*& each : streams) {
    const auto status = leanlstm_stream_resume(model, leanlstm_model_digest(model), state.data(), state.size(), &each);
    if (!accepted(status, LEANLSTM_INVALID_ARGUMENT)) return {};
    owners.emplace_back(each, leanlstm_stream_free);
  }
  const auto status =
      leanlstm_step(model, streams, kCalls, inputs.data(), inputs.size(), outputs.data(), outputs.size());
  if (!accepted(status, LEANLSTM_INVALID_ARGUMENT)) return {};
  return {bytes_in(outputs, kCalls, 0), bytes_in(outputs, kCalls, kCalls - 1)};
}

// The bytes of all outputs of a few calls on ones, as far as the model takes those. It goes on in a copy half way.
std::string streamed(const leanlstm_model* model) {
  std::vector<leanlstm_tensor> inputs(leanlstm_input_count(model)), outputs(leanlstm_output_count(model));
  Guarded memory;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    const leanlstm_port& port = *leanlstm_input(model, at);
    if (port.state >= 0) continue;
    leanlstm_tensor& tensor = inputs[at] = {nullptr, port.type, std::max(port.rank, 0), {}};
    Index count = 1;
    for (Index axis = 0; axis < tensor.rank; ++axis) {
      const bool is_steps = !axis && tensor.rank > 1 && port.shape[1] == 1;  // a stream's own state has one row
      count *= tensor.shape[axis] = port.shape[axis] < 0 ? 1 + 2 * is_steps : std::min<Index>(port.shape[axis], 24);
      if (count > 1 << 16) return "";
    }
    tensor.data = port.type == LEANLSTM_FLOAT32 ? static_cast<void*>(memory.copy(Values(count, 1)))
                  : port.type == LEANLSTM_INT64 ? static_cast<void*>(memory.copy(std::vector<std::int64_t>(count, 1)))
                  : port.type == LEANLSTM_INT32 ? static_cast<void*>(memory.copy(std::vector<std::int32_t>(count, 1)))
                                                : memory.copy(std::vector<char>(count, 1));
  }
  leanlstm_stream* opened;
  if (!accepted(leanlstm_stream_open(model, &opened), LEANLSTM_INVALID_ARGUMENT)) return "";
  OpenStream stream(opened, leanlstm_stream_free);
  std::string bytes;
  for (Index call = 0; call < kCalls; ++call) {
    if (call == 2)
      accepted(leanlstm_stream_reserve(stream.get(), inputs.data(), inputs.size()), LEANLSTM_INVALID_ARGUMENT);
    const auto together = call == 1 ? stepped(model, stream.get(), inputs) : std::vector<std::string>();
    const auto status = leanlstm_stream_run(stream.get(), inputs.data(), inputs.size(), outputs.data(), outputs.size());
    if (!accepted(status, LEANLSTM_INVALID_ARGUMENT)) break;
    for (const std::string& each : together) {
      if (each != bytes_in(outputs)) throw std::runtime_error("a stream gave other bits among others than alone");
    }
    bytes += bytes_in(outputs);
    if (call != 1) continue;
    succeed(leanlstm_stream_copy(stream.get(), &opened));
    stream.reset(opened);
  }
  return bytes;
}

// A random network that carries its h, and a linear layer with bands after it.
Json random_model(Random& random, Description& description) {
  const Index inputs = random.size(9), hidden = random.size(20);
  const Json network = random_network(random, description, inputs, hidden, true, {});
  const auto packed = description.packed<stored::Network>(network, kernels_named("portable"));
  Json bands = Json::array();
  const std::int32_t outputs[] = {1, 4, 18};
  description.append(bands, random_weights(random, Precision::int8, Form::dense, 1, 19, 0));
  description.append(bands, random_weights(random, Precision::int8, Form::dense, 6, 3, 0));
  for (Json& band : bands) band.erase("kind");
  bands[1]["outputs"] = description.store("int32", {3}, outputs);
  Json map = Json::array();
  description.append(map, random_weights(random, Precision::float32, Form::dense, packed.outputs(), 6, 0));
  map.push_back({{"kind", "banded"}, {"bands", bands}});

  Json manifest = Json::parse(R"({"tensors": {}, "notes": {"state": {"hn": "h"}, "graph": {
      "inputs": [{"name": "x", "dtype": "float32"}, {"name": "h", "dtype": "float32"}],
      "outputs": [{"name": "y", "dtype": "float32", "shape": null}, {"name": "hn", "dtype": "float32", "shape": null}],
      "constants": [], "parts": ["network", "head"], "body": {"results": [5, 3], "nodes": [
        {"op": "recurrent", "label": "", "inputs": [0, null, 1, null, null], "outputs": [2, 3, 4], "part": 0},
        {"op": "linear", "label": "", "inputs": [2], "outputs": [5], "part": 1}]}}}})");
  manifest["notes"]["graph"]["inputs"][0]["shape"] = {nullptr, 1, inputs};
  manifest["notes"]["graph"]["inputs"][1]["shape"] = {packed.cells(), nullptr, packed.h_width()};
  manifest["parts"]["network"] = network;
  manifest["parts"]["head"] = {{"kind", "affine"}, {"map", map}, {"bias", description.floats(random.values(19), {19})}};
  return manifest;
}

// A model that Python saved, with many kinds of node.
Json frozen_model(Description& description, Arrays& arrays) {
  std::stringstream content;
  content << std::ifstream(std::filesystem::u8path(LEANLSTM_FROZEN_MODEL), std::ios::binary).rdbuf();
  const ModelFile file(source_of(content.str()));
  for (const auto& [name, array] : file.arrays()) {
    arrays[name] = description.arrays.at(description.store(array.dtype.c_str(), array.shape, array.data));
  }
  return parse_json(file.manifest());
}

}  // namespace

void check_library(Index number, const Tables&) {
  Random random(number);
  Description description;
  Arrays frozen;
  const Json manifest = number % 2 ? frozen_model(description, frozen) : random_model(random, description);
  const Arrays& arrays = number % 2 ? frozen : description.arrays;
  const std::string whole = sealed(random, manifest, arrays, false);
  const LoadedModel model = loaded(whole);
  if (!model) throw std::runtime_error(leanlstm_error_message());

  std::vector<std::future<std::string>> threads;
  for (Index left = kStreams; left--;) threads.push_back(std::async(std::launch::async, streamed, model.get()));
  const std::string wanted = streamed(model.get());
  if (wanted.empty()) throw std::runtime_error(leanlstm_error_message());
  for (auto& thread : threads) {
    if (thread.get() != wanted) throw std::runtime_error("a stream on another thread gave other bits");
  }

  for (Index left = kModelChanges; left > 0; --left) {
    Json changed = manifest;
    const Index what = random.between(0, 7);
    if (what > 3) change(random, what > 5 ? changed["notes"] : changed);
    if (const Array& array = std::next(arrays.begin(), random.between(0, arrays.size() - 1))->second;
        what == 3 && array.bytes) {
      const_cast<char*>(array.data)[random.between(0, array.bytes - 1)] = char(random.between(0, 255));
    }
    std::string content = what < 2 ? whole : sealed(random, changed, arrays, what == 2);
    if (what == 0) content.resize(random.between(0, content.size() - 1));
    if (what == 1) content[random.between(0, content.size() - 1)] = char(random.between(0, 255));
    const LoadedModel other = loaded(content);
    if (other && streamed(other.get()) != wanted && what < 2)
      throw std::runtime_error("a damaged file gave other bits");
  }
}

}  // namespace leanlstm::sweep
