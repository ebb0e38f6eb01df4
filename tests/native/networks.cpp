// Whole networks against the portable kernels, which the Python tests hold to the float64 reference. Neither threads
// nor other callers may change a bit.
#include <future>

#include "cases.h"
#include "dispatch.h"
#include "random_network.h"

namespace leanlstm::sweep {
namespace {

struct Request {
  Index steps, batch;
  Values x;
  std::vector<std::int64_t> starts;  // empty unless packed
  std::vector<std::uint8_t> mask;    // may be empty
  bool keeps_detectors;
};

Request random_request(Random& random, Index inputs, Index batch, bool packed) {
  Request request{random.between(1, 6), batch, {}, {}, {}, random.one_in(2)};
  Index rows = request.steps * batch;
  if (packed) {
    request.starts = {0};
    for (Index step = 0, left = batch; step < request.steps; ++step, left = random.between(1, left)) {
      request.starts.push_back(rows = request.starts.back() + left);
    }
  } else if (random.one_in(3)) {
    for (Index row = 0; row < rows; ++row) request.mask.push_back(!random.one_in(3));
  }
  request.x = random.values(rows * inputs, 2);
  if (random.one_in(8)) request.x[0] = NAN;
  return request;
}

// The outputs, and then the state.
Values run(const Network& network, const Request& request) {
  Guarded memory;
  Random random(0);
  const Index batch = request.batch, inputs = network.inputs(), outputs = network.outputs();
  const Index states = network.cells() * batch, y_size = request.x.size() / inputs * outputs;
  const Index h_size = states * network.h_width(), c_size = states * network.c_width();
  const std::int64_t* starts = request.starts.empty() ? nullptr : memory.copy(request.starts);
  const NetworkCall call{request.steps,
                         {batch, starts, request.mask.empty() ? nullptr : memory.copy(request.mask)},
                         {memory.copy(request.x), batch * inputs, inputs, 0, starts},
                         {memory.zeros<float>(y_size), batch * outputs, outputs, 0, starts},
                         memory.copy(random.values(h_size)),
                         memory.copy(random.values(c_size)),
                         request.keeps_detectors ? memory.zeros<float>(states * network.memory_per_row()) : nullptr};
  network.run(call);
  Values results(call.y.data, call.y.data + y_size);
  results.insert(results.end(), call.h, call.h + h_size);
  results.insert(results.end(), call.c, call.c + c_size);
  return results;
}

// Threads then share the units of blocks whose rows have all ended.
void slice_step_by_step(Network& network) {
  network.span_rows = 1;
  for (std::vector<Cell>& layer : network.layers) {
    for (Cell& cell : layer) cell.max_slices = cell.thread_rows = 200;
  }
}

}  // namespace

void check_network(Index number, const Tables& tables) {
  Random random(number);
  const bool ragged = number % 8 == 0, tall = ragged || random.one_in(16), packed = ragged || random.one_in(3);
  const bool integers = random.one_in(2), crowded = random.one_in(4);
  const Index inputs = random.size(20), hidden = random.size(tall ? 20 : 80), threads = random.between(2, 4);
  const Request request = random_request(random, inputs, tall ? 101 : random.one_in(3) ? 1 : random.size(9), packed);
  const Index remembered = random.one_in(4) ? (request.x.size() / inputs + 1) / 2 : 0;
  Values table(request.x.begin(), request.x.begin() + remembered * inputs);
  if (remembered && std::isnan(table[0])) table[0] = 0;

  Description description;
  const Json entry = random_network(random, description, inputs, hidden, integers, table);
  const auto build = [&](const Kernels& kernels) {
    auto network = description.packed<stored::Network>(entry, kernels);
    draw_schedule(random, network);
    return network;
  };
  const Values wanted = run(build(kernels_named("portable")), request);
  for (const Kernels* kernels : tables) {
    auto network = build(*kernels);
    const Values alone = run(network, request);
    // A last bit of difference can round an activation to the next level.
    expect_all_near(*kernels, "against portable", alone, wanted, integers ? 0.03 : 2e-5);
    network.threads = threads;
    if (ragged) slice_step_by_step(network);
    auto other =
        std::async(crowded ? std::launch::async : std::launch::deferred, [&] { return run(network, request); });
    expect_all_near(*kernels, "several threads against one", run(network, request), alone, 0);
    if (crowded) expect_all_near(*kernels, "a second caller", other.get(), alone, 0);
  }
}

}  // namespace leanlstm::sweep
