// The C interface.
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "bindings/c/caller.h"
#include "dispatch.h"
#include "executor/per_thread.h"
#include "leanlstm.h"
#include "loader/saved_model.h"

#ifdef _WIN32
#include "win32.h"
#endif

using namespace leanlstm;

struct leanlstm_model {
  std::shared_ptr<const SavedModel> saved;
  std::vector<leanlstm_port> inputs, outputs;
};

struct leanlstm_stream {
  std::shared_ptr<const SavedModel> saved;
  Stream stream;
  std::unique_ptr<Caller> caller = nullptr;  // a stream that only takes part in steps needs none
  bool is_listed = false;

  Caller& own_caller() { return *(caller ? caller : caller = std::make_unique<Caller>()); }
};

namespace {

static_assert(LEANLSTM_MAX_RANK == kMostAxes);

thread_local char message[1024];

// What a thread keeps from one call to the next.
struct Kept {
  Results of_run;
  Results of_step, of_earlier_step;  // which may be the inputs of streams that are still to come
  std::vector<Stream*> listed;
  StreamCall together;
};

struct Failure {
  leanlstm_status status;
  std::string reason;
};

leanlstm_status failed(leanlstm_status status, const char* reason) noexcept {
  std::size_t size = std::min(std::strlen(reason), sizeof message - 1);
  while (size && (reason[size] & 0xc0) == 0x80) --size;  // not within a character
  std::memcpy(message, reason, size);
  message[size] = 0;
  return status;
}

template <class Work>
leanlstm_status as_status(const Work& work) noexcept {
  try {
    work();
    return LEANLSTM_OK;
  } catch (const Failure& failure) {
    return failed(failure.status, failure.reason.c_str());
  } catch (const std::invalid_argument& error) {
    return failed(LEANLSTM_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return failed(LEANLSTM_OUT_OF_MEMORY, "there is not enough memory");
  } catch (const std::exception& error) {
    return failed(LEANLSTM_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) refuse("the argument '", name, "' is NULL");
  return *pointer;
}

// `*result` is null unless `make` succeeds.
template <class T, class Make>
leanlstm_status create(T** result, const char* name, const Make& make) {
  return as_status([&] {
    required(result, name) = nullptr;
    *result = make();
  });
}

std::int32_t type_code(Element element) { return LEANLSTM_FLOAT32 + std::int32_t(element); }

std::vector<leanlstm_port> described(const std::vector<Port>& ports) {
  std::vector<leanlstm_port> found;
  for (const Port& port : ports) {
    found.push_back({port.name.c_str(), type_code(port.element), port.shape ? int(port.shape->size()) : -1, {}, -1});
    if (port.shape) std::copy(port.shape->begin(), port.shape->end(), found.back().shape);
  }
  return found;
}

leanlstm_model* load(const Source& source, const std::string& name, Index threads) {
  if (threads < 1) refuse("the number of threads must be at least 1, not ", threads);
  const Kernels& kernels = active_kernels();
  std::shared_ptr<const SavedModel> saved;
  try {
    saved = std::make_shared<SavedModel>(source, kernels, usable_threads(threads));
  } catch (const std::invalid_argument& error) {
    throw Failure{LEANLSTM_INVALID_FILE, "cannot load " + name + ": " + error.what()};
  }
  leanlstm_model model{saved, described(saved->graph().inputs), described(saved->graph().outputs)};
  for (std::size_t input = 0; input < model.inputs.size(); ++input) {
    if (const Index output = saved->state()[input]; output != kAbsent) {
      model.inputs[input].state = output, model.outputs[output].state = input;
    }
  }
  return new leanlstm_model(std::move(model));
}

std::FILE* open_to_read(const char* path) {
#ifdef _WIN32
  return win32::open_to_read(path);
#else
  return std::fopen(path, "rb");
#endif
}

[[noreturn]] void cannot_read(const char* path) {
  const int code = errno;
  throw Failure{LEANLSTM_CANNOT_READ,
                std::string("cannot read ") + path + ": " + std::generic_category().message(code)};
}

Given given_of(const leanlstm_tensor& tensor, const Port& port) {
  if (tensor.type != type_code(port.element)) refuse(port.label, " must be ", kElementNames[int(port.element)]);
  if (tensor.rank < 0 || tensor.rank > kMostAxes) refuse("the rank of ", port.label, " must be from 0 to ", kMostAxes);
  Given given{tensor.data, tensor.rank, {}};
  for (Index axis = 0, count = 1; axis < tensor.rank; ++axis) {
    const std::int64_t size = given.shape[axis] = tensor.shape[axis];
    if (size < 0) refuse(port.label, " has a size of ", Index(size));
    if (size > kMostValues || (count *= std::max<Index>(size, 1)) > kMostValues) {
      refuse(port.label, " has more than 2^31 values, which is the limit");
    }
  }
  if (!tensor.data && given.size()) refuse("the data of ", port.label, " is NULL");
  return given;
}

void describe(const Given& given, const Port& port, leanlstm_tensor& tensor) {
  tensor.data = given.data, tensor.type = type_code(port.element), tensor.rank = given.rank;
  for (Index axis = 0; axis < kMostAxes; ++axis) tensor.shape[axis] = axis < given.rank ? given.shape[axis] : 0;
}

const std::vector<Port>& input_ports(const SavedModel& saved, size_t count) {
  const std::vector<Port>& ports = saved.graph().inputs;
  if (count != ports.size()) refuse("the model has ", Index(ports.size()), " inputs, not ", Index(count));
  return ports;
}

// With `carries`, a state that is left out gets the rank kAbsent.
void read_inputs(const SavedModel& saved, bool carries, const leanlstm_tensor* inputs, size_t count, Given* given) {
  const std::vector<Port>& ports = input_ports(saved, count);
  if (count) required(inputs, "inputs");
  for (size_t at = 0; at < count; ++at) {
    const bool carried = carries && saved.state()[at] != kAbsent && !inputs[at].data && !inputs[at].type;
    carried ? void(given[at].rank = kAbsent) : void(given[at] = given_of(inputs[at], ports[at]));
  }
}

// `run` takes the inputs, and gives the results.
template <class Run>
void call(const SavedModel& saved, bool carries, const leanlstm_tensor* inputs, size_t input_count,
          leanlstm_tensor* outputs, size_t output_count, const Run& run) {
  const Graph& graph = saved.graph();
  if (input_count != graph.inputs.size() || output_count != graph.outputs.size()) {
    refuse("the model has ", Index(graph.inputs.size()), " inputs and ", Index(graph.outputs.size()), " outputs, not ",
           Index(input_count), " and ", Index(output_count));
  }
  if (output_count) required(outputs, "outputs");
  Given given[kMostPorts];
  read_inputs(saved, carries, inputs, input_count, given);
  const std::vector<Given>& results = run(given);
  for (size_t at = 0; at < output_count; ++at) describe(results[at], graph.outputs[at], outputs[at]);
}

void list_streams(const SavedModel& saved, leanlstm_stream* const* streams, size_t count,
                  std::vector<Stream*>& listed) {
  if (count) required(streams, "streams");
  for (size_t at = 0; at < count; ++at) {
    if (required(streams[at], "streams").saved.get() != &saved)
      refuse("the stream ", Index(at), " is of another model");
  }
  listed.resize(count);
  size_t at = 0;
  for (; at < count && !std::exchange(streams[at]->is_listed, true); ++at) listed[at] = &streams[at]->stream;
  for (size_t each = 0; each < at; ++each) streams[each]->is_listed = false;
  if (at < count) refuse("the stream ", Index(at), " is listed twice");
}

}  // namespace

int32_t leanlstm_abi_version(void) { return LEANLSTM_ABI_VERSION; }

const char* leanlstm_error_message(void) { return message; }

leanlstm_status leanlstm_load(const char* path, leanlstm_model** model) {
  return leanlstm_load_for_threads(path, 1, model);
}

leanlstm_status leanlstm_load_for_threads(const char* path, int32_t threads, leanlstm_model** model) {
  return create(model, "model", [&] {
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(open_to_read(&required(path, "path")), std::fclose);
    if (!file) cannot_read(path);
    const auto read = [&](char* buffer, Index size) {
      const Index count = std::fread(buffer, 1, size, file.get());
      if (std::ferror(file.get())) cannot_read(path);
      return count;
    };
    return load(read, path, threads);
  });
}

leanlstm_status leanlstm_load_bytes(const void* bytes, size_t size, leanlstm_model** model) {
  return leanlstm_load_bytes_for_threads(bytes, size, 1, model);
}

leanlstm_status leanlstm_load_bytes_for_threads(const void* bytes, size_t size, int32_t threads,
                                                leanlstm_model** model) {
  return create(model, "model", [&] {
    const char* start = static_cast<const char*>(bytes);
    if (size) required(start, "bytes");
    return load(source_of({start, size}), "the model", threads);
  });
}

void leanlstm_model_free(leanlstm_model* model) { delete model; }

const char* leanlstm_model_digest(const leanlstm_model* model) { return model ? model->saved->digest().c_str() : ""; }

const char* leanlstm_model_instruction_set(const leanlstm_model* model) {
  return model ? model->saved->model().kernels().name : "";
}

size_t leanlstm_input_count(const leanlstm_model* model) { return model ? model->inputs.size() : 0; }

size_t leanlstm_output_count(const leanlstm_model* model) { return model ? model->outputs.size() : 0; }

const leanlstm_port* leanlstm_input(const leanlstm_model* model, size_t index) {
  return index < leanlstm_input_count(model) ? &model->inputs[index] : nullptr;
}

const leanlstm_port* leanlstm_output(const leanlstm_model* model, size_t index) {
  return index < leanlstm_output_count(model) ? &model->outputs[index] : nullptr;
}

leanlstm_status leanlstm_run(const leanlstm_model* model, const leanlstm_tensor* inputs, size_t input_count,
                             leanlstm_tensor* outputs, size_t output_count) {
  return as_status([&] {
    const SavedModel& saved = *required(model, "model").saved;
    call(saved, false, inputs, input_count, outputs, output_count, [&](const Given* given) -> auto& {
      Results& results = per_thread<Kept>().of_run;
      const auto plan = saved.model().plan(given);
      return results.filled(saved.graph().outputs, *plan, kAbsent,
                            [&](void* const* to) { saved.model().run(*plan, given, to); });
    });
  });
}

leanlstm_status leanlstm_stream_open(const leanlstm_model* model, leanlstm_stream** stream) {
  return create(stream, "stream", [&] {
    const auto& saved = required(model, "model").saved;
    return new leanlstm_stream{saved, Stream(saved->model(), saved->state())};
  });
}

leanlstm_status leanlstm_stream_run(leanlstm_stream* stream, const leanlstm_tensor* inputs, size_t input_count,
                                    leanlstm_tensor* outputs, size_t output_count) {
  return as_status([&] {
    call(*required(stream, "stream").saved, true, inputs, input_count, outputs, output_count,
         [&](Given* given) -> auto& { return stream->own_caller().run(stream->stream, given); });
  });
}

leanlstm_status leanlstm_stream_reserve(leanlstm_stream* stream, const leanlstm_tensor* inputs, size_t input_count) {
  return as_status([&] {
    Given given[kMostPorts];
    read_inputs(*required(stream, "stream").saved, true, inputs, input_count, given);
    stream->own_caller().reserve(stream->stream, given);
  });
}

leanlstm_status leanlstm_step(const leanlstm_model* model, leanlstm_stream* const* streams, size_t stream_count,
                              const leanlstm_tensor* inputs, size_t input_count, leanlstm_tensor* outputs,
                              size_t output_count) {
  return as_status([&] {
    Kept& kept = per_thread<Kept>();
    std::vector<Stream*>& listed = kept.listed;
    StreamCall& together = kept.together;
    const SavedModel& saved = *required(model, "model").saved;
    std::swap(kept.of_step, kept.of_earlier_step);
    list_streams(saved, streams, stream_count, listed);
    call(saved, true, inputs, input_count, outputs, output_count, [&](const Given* given) -> auto& {
      const auto find = [&](const Given* all) { return saved.model().plan(all); };
      const Plan& plan = stream_count
                             ? together.plan(*listed[0], listed.data(), stream_count, given, true, find)
                             : together.plan(Stream(saved.model(), saved.state()), nullptr, 0, given, true, find);
      return kept.of_step.filled(saved.graph().outputs, plan, stream_count, [&](void* const* to) {
        Workspace::lend([&](Workspace& workspace) { together.run(to, workspace); });
      });
    });
  });
}

leanlstm_status leanlstm_stream_state(const leanlstm_stream* stream, leanlstm_tensor* inputs, size_t input_count) {
  return as_status([&] {
    const std::vector<Port>& ports = input_ports(*required(stream, "stream").saved, input_count);
    if (input_count) required(inputs, "inputs");
    std::vector<Given> state(input_count, {nullptr, kAbsent, {}});
    stream->stream.fill(state.data());
    for (size_t at = 0; at < input_count; ++at) {
      state[at].rank == kAbsent ? void(inputs[at] = {}) : describe(state[at], ports[at], inputs[at]);
    }
  });
}

leanlstm_status leanlstm_stream_resume(const leanlstm_model* model, const char* digest, const leanlstm_tensor* inputs,
                                       size_t input_count, leanlstm_stream** stream) {
  return create(stream, "stream", [&] {
    const auto& saved = required(model, "model").saved;
    if (saved->digest() != &required(digest, "digest")) refuse("that state is of another model");
    const std::vector<Port>& ports = input_ports(*saved, input_count);
    std::vector<Given> state(input_count, {nullptr, kAbsent, {}});
    for (size_t at = 0; at < input_count; ++at) {
      if (saved->state()[at] != kAbsent) state[at] = given_of((&required(inputs, "inputs"))[at], ports[at]);
    }
    Stream resumed(saved->model(), saved->state());
    resumed.start(state.data());
    return new leanlstm_stream{saved, std::move(resumed)};
  });
}

leanlstm_status leanlstm_stream_reset(leanlstm_stream* stream) {
  return as_status([&] { required(stream, "stream").stream.reset(); });
}

leanlstm_status leanlstm_stream_copy(const leanlstm_stream* stream, leanlstm_stream** copy) {
  return create(copy, "copy", [&] { return new leanlstm_stream{required(stream, "stream").saved, stream->stream}; });
}

void leanlstm_stream_free(leanlstm_stream* stream) { delete stream; }
