// Both passes of training, on either tape, against the portable kernels. Threads may not change a bit.
#include "cases.h"
#include "dispatch.h"
#include "guarded.h"
#include "training/spans.h"

namespace leanlstm::sweep {
namespace {

// Makes a case's arrays, and reads the results out of them without their padding.
class Grids {
 public:
  Grids(Random& random, Guarded& memory) : random_(random), memory_(memory) {}

  // Rows are padded to a multiple of `lanes`.
  Grid drawn(Index rows, Index width, Index lanes = 1) {
    const Grid grid = zeros(rows, width, lanes);
    for (Index row = 0; row < rows; ++row) std::copy_n(random_.values(width).data(), width, grid[row]);
    return grid;
  }

  Grid zeros(Index rows, Index width, Index lanes = 1) {
    return {memory_.zeros<float>(rows * round_up(width, lanes)), round_up(width, lanes)};
  }

  Grid weights(Index parts, Index rows, Index padded_rows, Index width) {
    const Values values = random_.values(parts * rows * width, 1 / std::sqrt(float(width)));
    const Grid grid = zeros(parts * padded_rows, width);
    for (Index part = 0; part < parts; ++part)
      std::copy_n(&values[part * rows * width], rows * width, grid[part * padded_rows]);
    return grid;
  }

  Carried carried(const Lesson& l) {
    const Index lanes = l.kernels->lanes;
    const Grid h = drawn(l.batch, l.hidden, lanes);
    return {h, l.feedback ? drawn(l.batch, l.fed, lanes) : h, drawn(l.batch, l.hidden, lanes)};
  }

  void read(Grid grid, Index rows, Index width) {
    for (Index row = 0; row < rows; ++row) results.insert(results.end(), grid[row], grid[row] + width);
  }

  Values results;

 private:
  Random& random_;
  Guarded& memory_;
};

Values run(Random random, const Kernels& kernels, bool compact, Index threads) {
  Guarded memory;
  Grids arrays(random, memory);
  const bool feedback = random.one_in(2), deep = random.one_in(8);  // more terms than one block of a product
  Lesson l{};
  l.kernels = &kernels;
  l.kind = &kKinds[random.between(0, 1)];  // those that have training kernels
  const Index gates = l.kind->gates;
  l.inputs = deep ? 200 : random.size(33);
  l.hidden = random.size(deep ? 9 : 52);
  l.fed = feedback ? random.size(33) : l.hidden;
  l.reverse = random.one_in(2);
  l.steps = random.between(1, 5);
  l.batch = random.size(13);
  l.chunk_steps = random.between(1, 5);
  l.threads = threads;
  std::vector<std::int64_t> starts{0};
  for (Index step = 0, left = l.batch; step < l.steps; ++step, left -= left > 1 && random.one_in(2)) {
    starts.push_back(starts.back() + left);
  }
  const Index rows = starts.back(), width = l.width(), lanes = kernels.lanes;
  l.starts = memory.copy(starts);
  l.input = arrays.weights(gates, l.hidden, width, l.inputs);
  l.recurrent = arrays.weights(gates, l.hidden, width, l.fed);
  if (feedback) l.feedback = arrays.weights(1, l.fed, l.fed, l.hidden);
  l.x = arrays.drawn(rows, l.inputs);
  l.h = arrays.zeros(rows, l.hidden);
  l.u = feedback ? arrays.zeros(rows, l.fed) : l.h;
  l.first_u = arrays.drawn(l.batch, l.fed);
  if (compact) {
    l.compact = memory.zeros<std::uint8_t>(rows * l.compact_row());
  } else {
    l.gates = arrays.zeros(rows, kSums * width);
    l.marks = memory.zeros<float>(ceil_div(l.steps, l.chunk_steps) * l.batch * width);
  }
  const Carried state = arrays.carried(l), carried = arrays.carried(l);
  forward(l, arrays.drawn(kSums, l.hidden, lanes).data, state);

  const Gradients d{arrays.drawn(rows, l.hidden),
                    feedback ? arrays.drawn(rows, l.fed) : Grid{},
                    arrays.zeros(rows, l.inputs),
                    arrays.zeros(gates * width, l.inputs, lanes),
                    arrays.zeros(gates * width, l.fed, lanes),
                    feedback ? arrays.zeros(l.fed, width) : Grid{},
                    memory.zeros<float>(kSums * width)};
  backward(l, d, carried);

  arrays.read(l.u, rows, l.fed);
  arrays.read(state.c, l.batch, l.hidden);
  arrays.read(d.x, rows, l.inputs);
  arrays.read(carried.u, l.batch, l.fed);
  arrays.read(carried.c, l.batch, l.hidden);
  arrays.read({d.bias, width}, kSums, l.hidden);
  if (feedback) arrays.read(d.feedback, l.fed, l.hidden);
  for (Index gate = 0; gate < gates; ++gate) {
    arrays.read(d.input.from(gate * width), l.hidden, l.inputs);
    arrays.read(d.recurrent.from(gate * width), l.hidden, l.fed);
  }
  return arrays.results;
}

Values run_in_spans(Random random, const Kernels& kernels, Index threads) {
  Guarded memory;
  Grids arrays(random, memory);
  Lesson l{};
  l.kernels = &kernels, l.kind = &kKinds[random.between(0, 1)], l.threads = threads;
  l.reverse = random.one_in(2), l.steps = random.between(1, 7), l.batch = random.size(7);
  l.chunk_steps = random.between(1, 3), l.fed = random.size(20);
  std::vector<std::int64_t> starts{0};
  for (Index step = 0, left = l.batch; step < l.steps; ++step, left -= left > 1 && random.one_in(2)) {
    starts.push_back(starts.back() + left);
  }
  l.starts = memory.copy(starts);
  const Index rows = starts.back(), length = random.between(1, 4), firsts = ceil_div(l.steps, length) * l.batch;
  const Index inputs = l.fed, gates = l.kind->gates, lanes = kernels.lanes;
  std::vector<Level> levels(random.between(1, 3));
  for (Level& level : levels) {
    const bool projects = random.one_in(3);
    l.inputs = l.fed, l.hidden = random.size(20), l.fed = projects ? random.size(20) : l.hidden;
    l.input = arrays.weights(gates, l.hidden, l.width(), l.inputs);
    l.recurrent = arrays.weights(gates, l.hidden, l.width(), l.fed);
    l.feedback = projects ? arrays.weights(1, l.fed, l.fed, l.hidden) : Grid{};
    std::vector<std::uint8_t> kept(rows * l.inputs);
    for (std::uint8_t& flag : kept) flag = !random.one_in(4);
    level.lesson = l, level.kept = random.one_in(2) ? memory.copy(kept) : nullptr, level.scale = 1.25f;
    level.first_u = arrays.zeros(firsts, l.fed), level.first_c = arrays.zeros(firsts, l.hidden);
    level.state = arrays.carried(l), level.carried = arrays.carried(l);
    level.gradients.input = arrays.zeros(gates * l.width(), l.inputs, lanes);
    level.gradients.recurrent = arrays.zeros(gates * l.width(), l.fed, lanes);
  }
  const Grid x = arrays.drawn(rows, inputs), y = arrays.zeros(rows, l.fed), d_x = arrays.zeros(rows, inputs);
  forward_in_spans(levels, length, x, y);
  backward_in_spans(levels, length, x, arrays.drawn(rows, l.fed), d_x);
  arrays.read(y, rows, l.fed);
  arrays.read(d_x, rows, inputs);
  for (const Level& level : levels) arrays.read(level.gradients.recurrent, level.lesson.hidden, level.lesson.fed);
  return arrays.results;
}

}  // namespace

void check_training(Index number, const Tables& tables) {
  Random random(number);
  const bool compact = random.one_in(2);
  const Index threads = random.between(2, 4);
  const Values wanted = run(random, kernels_named("portable"), compact, 1);
  const Values spanned = run_in_spans(random, kernels_named("portable"), 1);
  for (const Kernels* kernels : tables) {
    const Values alone = run(random, *kernels, compact, 1);
    expect_all_near(*kernels, "against portable", alone, wanted, compact ? 0.05 : 2e-5);
    expect_all_near(*kernels, "several threads against one", run(random, *kernels, compact, threads), alone, 0);
    expect_all_near(*kernels, "in spans", run_in_spans(random, *kernels, threads), spanned, 2e-5);
  }
}

}  // namespace leanlstm::sweep
