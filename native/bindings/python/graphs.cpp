// Whole models and their streams, on NumPy arrays.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/calls.h"
#include "bindings/python/module.h"
#include "dispatch.h"
#include "executor/per_thread.h"
#include "executor/winograd.h"
#include "graph/stream.h"

namespace leanlstm {
namespace {

std::vector<Runner> runners_of(const nb::tuple& parts) {
  std::vector<Runner> runners;
  for (nb::handle part : parts) {
    if (nb::isinstance<Network>(part)) {
      runners.emplace_back(&nb::cast<const Network&>(part));
    } else {
      runners.emplace_back(&nb::cast<const Affine&>(part));
    }
  }
  return runners;
}

// Plans are found while the GIL is held, so that no fork can happen under the model's lock.
class BoundModel : public Model {
 public:
  BoundModel(nb::object graph, nb::tuple parts, nb::tuple names, std::string_view isa)
      : Model(nb::cast<const Graph&>(graph), runners_of(parts), kernels_named(isa)),
        ports(Model::graph(), names),
        graph_(graph),
        parts_(parts) {}

  // None unless `feeds` are as `Ports::read` wants them.
  nb::object run(nb::handle feeds) const {
    Held held;
    Given inputs[kMostPorts];
    if (!ports.read(feeds, [](std::size_t) { return true; }, held, inputs)) return nb::none();
    const auto plan = Model::plan(inputs);
    nb::list results;
    void* outputs[kMostPorts];
    for (std::size_t at = 0; at < plan->outputs.size(); ++at) {
      outputs[at] = ports.append(results, at, plan->outputs[at].shape, kAbsent, held);
    }
    {
      nb::gil_scoped_release released;
      Model::run(*plan, inputs, outputs);
    }
    return results;
  }

  const Ports ports;

 private:
  nb::object graph_;
  nb::tuple parts_;
};

// A model with the output that feeds each of its inputs, if any.
struct Carrier {
  Carrier(nb::object owner, std::vector<Index> pairs)
      : owner(owner),
        model(nb::cast<const BoundModel&>(owner)),
        fed_by(std::move(pairs)),
        shown(model.graph().outputs.size(), true) {
    if (fed_by.size() != model.graph().inputs.size()) refuse("each input needs an output, or -1");
    for (std::size_t at = 0; at < fed_by.size(); ++at) {
      if (fed_by[at] == kAbsent) continue;
      const Index output = fed_by[at] = wrapped(fed_by[at], shown.size(), "output");
      if (model.graph().outputs[output].element != model.graph().inputs[at].element) refuse("a state keeps its type");
      shown[output] = false;
    }
    if (std::find(shown.begin(), shown.end(), true) == shown.end()) shown.flip();
  }

  const nb::object owner;
  const BoundModel& model;
  std::vector<Index> fed_by;
  std::vector<bool> shown;  // the outputs that are not state, or else all
};

struct BoundStream : Stream {
  explicit BoundStream(nb::pointer_and_handle<Carrier> given)
      : Stream(given.p->model, given.p->fed_by), owner(nb::borrow(given.h)), carrier(*given.p) {}

  void require_idle() const {
    if (is_busy) refuse("a stream is listed twice, or is in a call of another thread");
  }

  // Zeros stand for the states that `state` lacks.
  void start(const nb::dict& state) {
    Held held;
    Given inputs[kMostPorts];
    const Ports& ports = carrier.model.ports;
    const auto is_given = [&](std::size_t at) { return fed_by()[at] != kAbsent && state.contains(ports.name(at)); };
    if (!ports.read(state, is_given, held, inputs)) refuse("a state must be dense arrays of its inputs' types");
    require_idle(), Stream::start(inputs);
  }

  // Those whose shapes are known.
  nb::dict state() const {
    require_idle();
    std::vector<Given> inputs(fed_by().size(), {nullptr, kAbsent, {}});
    fill(inputs.data());
    Held held;
    nb::dict found;
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      const Given& own = inputs[at];
      if (own.rank == kAbsent) continue;
      nb::list made;
      void* to = carrier.model.ports.append(made, fed_by()[at], {own.shape, own.shape + own.rank}, kAbsent, held);
      std::copy_n(static_cast<const char*>(own.data), own.size() * bytes_of(model().graph().inputs[at].element),
                  static_cast<char*>(to));
      found[carrier.model.ports.name(at)] = made[0];
    }
    return found;
  }

  const nb::object owner;
  const Carrier& carrier;
  bool is_busy = false;
};

// Keeps other threads from some streams while the GIL is given up.
struct Taken {
  std::vector<Stream*> streams;

  ~Taken() {
    for (Stream* each : streams) static_cast<BoundStream*>(each)->is_busy = false;
  }

  void add(BoundStream& stream) { stream.require_idle(), streams.push_back(&stream), stream.is_busy = true; }
};

// None unless `feeds` are as `Ports::read` wants them.
nb::object call(const Carrier& carrier, const Taken& taken, nb::handle feeds, bool has_axis) {
  constexpr Index kKeptBytes = 16 << 20;
  struct Kept {
    StreamCall together;
    Buffer<char> states;
  };
  StreamCall& together = per_thread<Kept>().together;
  Buffer<char>& states = per_thread<Kept>().states;
  const BoundModel& model = carrier.model;
  Held held;
  Given inputs[kMostPorts];
  if (!model.ports.read(feeds, [&](std::size_t at) { return carrier.fed_by[at] == kAbsent; }, held, inputs))
    return nb::none();
  const Index count = taken.streams.size();
  const auto find = [&](const Given* all) { return model.plan(all); };
  const Plan& plan = count ? together.plan(*taken.streams[0], taken.streams.data(), count, inputs, has_axis, find)
                           : together.plan(Stream(model, carrier.fed_by), nullptr, 0, inputs, has_axis, find);
  nb::list results;
  void* outputs[kMostPorts];
  Index offsets[kMostPorts], bytes = 0;
  for (std::size_t at = 0; at < plan.outputs.size(); ++at) {
    const Tensor& output = plan.outputs[at];
    offsets[at] = bytes;
    if (carrier.shown[at])
      outputs[at] = model.ports.append(results, at, output.shape, has_axis ? count : kAbsent, held);
    if (!carrier.shown[at]) bytes += round_up(count * output.size() * bytes_of(output.type), kLine);
  }
  {
    nb::gil_scoped_release released;
    states.reserve(bytes + 1);
    for (std::size_t at = 0; at < plan.outputs.size(); ++at) {
      if (!carrier.shown[at]) outputs[at] = states.data() + offsets[at];
    }
    Workspace::lend([&](Workspace& workspace) { together.run(outputs, workspace); });
    states.release_if_over(kKeptBytes);
  }
  return results;
}

nb::object step(const Carrier& carrier, const nb::tuple& streams, nb::handle feeds) {
  Taken taken;
  taken.streams.reserve(streams.size());
  for (nb::handle each : streams) {
    BoundStream* stream = nullptr;
    if (!nb::try_cast(each, stream) || !stream) throw nb::type_error("step takes the streams that model.stream() gave");
    if (&stream->carrier != &carrier) refuse("the stream ", Index(taken.streams.size()), " is of another model");
    taken.add(*stream);
  }
  return call(carrier, taken, feeds, true);
}

}  // namespace

void bind_graphs(nb::module_& module) {
  module.def("winograd_share", Winograd::share);
  nb::class_<Model>(module, "ModelBase");
  nb::class_<BoundModel, Model>(module, "Model")
      .def(nb::init<nb::object, nb::tuple, nb::tuple, std::string_view>())
      .def("run", &BoundModel::run, nb::arg("feeds").none());
  nb::class_<Carrier>(module, "Carrier").def(nb::init<nb::object, std::vector<Index>>()).def("step", step);
  nb::class_<BoundStream>(module, "Stream")
      .def(nb::init<nb::pointer_and_handle<Carrier>>())
      .def("_start", &BoundStream::start)
      .def("_arrays", &BoundStream::state)
      .def("_run", [](BoundStream& self, nb::handle feeds) {
        Taken taken;
        taken.add(self);
        return call(self.carrier, taken, feeds, false);
      });
}

}  // namespace leanlstm
