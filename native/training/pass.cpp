#include "training/pass.h"

#include <utility>

#include "executor/pool.h"

namespace leanlstm {
namespace {

constexpr Index kThreadRows = 3;  // of a batch; with fewer, a thread would wait for the weights

// All of it belongs to the calling thread, so that workers allocate nothing.
struct Workspace {
  Packs packs;
  Matrix x, u, h;
  FloatBlock gates, c, row, dx, du;
};

void add(const float* from, Index count, float* to) {
  for (Index at = 0; at < count; ++at) to[at] += from[at];
}

// Steps whose products with the input are one matrix product.
struct Chunk {
  Index index, first_step, steps, first_row, rows;
};

// What the two passes share. Each sum is made by one thread and in one order, so no result depends on their number.
class Pass {
 protected:
  Pass(const Lesson& lesson, Packs* kept)
      : l_(lesson),
        kernels_(lesson.cell()),
        width_(lesson.width()),
        gate_rows_(lesson.gate_rows()),
        first_recurrent_(kSums * width_ - gate_rows_),
        chunks_(ceil_div(lesson.steps, lesson.chunk_steps)),
        most_rows_(lesson.starts[std::min(lesson.steps, lesson.chunk_steps)]),
        team_(lesson.threads),
        packs_(kept ? *kept : own_.packs),
        packed_(kept && std::exchange(kept->ready, true)) {}

  // In the order in which the cell meets them.
  Chunk chunk(Index turn) const {
    const Index index = l_.reverse ? chunks_ - 1 - turn : turn;
    const Index first = index * l_.chunk_steps, end = std::min(l_.steps, first + l_.chunk_steps);
    return {index, first, end - first, l_.starts[first], l_.starts[end] - l_.starts[first]};
  }

  Index step_of(const Chunk& chunk, Index turn) const {
    return chunk.first_step + (l_.reverse ? chunk.steps - 1 - turn : turn);
  }

  Index rows_at(Index step) const { return step < 0 || step >= l_.steps ? 0 : l_.starts[step + 1] - l_.starts[step]; }
  float* mark(const Chunk& chunk, Index row) const { return l_.marks + (chunk.index * l_.batch + row) * width_; }
  std::uint8_t* compact_row(Index row) const { return l_.compact + row * l_.compact_row(); }

  // Calls job(first, end) for parts of `count` things, which begin at multiples of `grain`.
  template <class Job>
  void share(Index count, Index grain, const Job& job) {
    const Index grains = ceil_div(count, grain), members = std::clamp<Index>(count / grain, 1, team_.size());
    team_.run(members, [&](Index member) {
      const KernelMode mode;
      job(grains * member / members * grain, std::min(count, grains * (member + 1) / members * grain));
    });
  }

  const Lesson& l_;
  const TrainingKernels& kernels_;
  const Index width_, gate_rows_, first_recurrent_, chunks_, most_rows_;
  Team team_;
  Workspace own_;
  Packs& packs_;
  const bool packed_;
};

class Forward : Pass {
 public:
  Forward(const Lesson& lesson, const float* bias, const Carried& state, Packs* kept)
      : Pass(lesson, kept),
        bias_{const_cast<float*>(bias), 0},
        state_(state),
        sums_(grid_in(own_.gates, most_rows_, kSums * width_)),
        factors_(grid_in(own_.row, l_.batch, kernels_.factors * width_)) {}

  void run() {
    pack(packs_.input, l_.input, l_.inputs, gate_rows_);
    pack(packs_.recurrent, l_.recurrent, l_.fed, gate_rows_);
    if (l_.feedback) pack(packs_.feedback, l_.feedback, l_.hidden, l_.fed);
    for (Index turn = 0; turn < chunks_; ++turn) {
      const Chunk now = chunk(turn);
      share(now.rows, 12, [&](Index first, Index end) {
        packs_.input.multiply(l_.x.from(now.first_row + first), end - first, bias_, sums_.from(first));
      });
      share(l_.batch, kThreadRows, [&](Index first, Index end) {
        for (Index row = first; l_.marks && row < end; ++row) std::copy_n(state_.c[row], width_, mark(now, row));
        for (Index at = 0; at < now.steps; ++at) step(now, step_of(now, at), first, end);
      });
    }
  }

 private:
  void pack(Matrix& matrix, Grid weights, Index inputs, Index outputs) {
    if (packed_) return;
    matrix.shape(*l_.kernels, inputs, outputs);
    share(inputs, 16, [&](Index first, Index end) { matrix.set_transposed(first, end, weights); });
  }

  void step(const Chunk& chunk, Index step, Index first, Index end) {
    if ((end = std::min(end, rows_at(step))) <= first) return;
    const Index start = l_.starts[step];
    const Grid sums = sums_.from(start - chunk.first_row);
    // The input's product has left the sums that are the recurrent one's alone without their bias.
    for (Index row = first; first_recurrent_ && row < end; ++row) {
      float* alone = sums[row] + gate_rows_;
      bias_ ? std::copy_n(bias_.data + gate_rows_, first_recurrent_, alone)
            : std::fill_n(alone, first_recurrent_, 0.0f);
    }
    const Grid recurrent = sums.from(first, first_recurrent_);
    packs_.recurrent.multiply(state_.u.from(first), end - first, recurrent, recurrent);
    for (Index row = first; row < end; ++row) {
      float* gates = l_.gates ? l_.gates[start + row] : sums[row];
      kernels_.activate(sums[row], width_, gates);
      kernels_.advance(gates, width_, state_.c[row], state_.h[row], l_.compact ? factors_[first] : nullptr);
      if (l_.compact) l_.kernels->compress(factors_[first], kernels_.factors, width_, compact_row(start + row));
      std::copy_n(state_.h[row], l_.hidden, l_.h[start + row]);
    }
    if (!l_.feedback) return;
    packs_.feedback.multiply(state_.h.from(first), end - first, {}, state_.u.from(first));
    for (Index row = first; row < end; ++row) std::copy_n(state_.u[row], l_.fed, l_.u[start + row]);
  }

  const Grid bias_;
  const Carried& state_;
  const Grid sums_, factors_;
};

class Backward : Pass {
 public:
  Backward(const Lesson& lesson, const Gradients& gradients, const Carried& carried, Packs* kept)
      : Pass(lesson, kept),
        d_(gradients),
        carried_(carried),
        factors_(grid_in(own_.gates, most_rows_, kernels_.factors * width_)),
        c_(grid_in(own_.c, l_.batch, width_)),
        unused_h_(grid_in(own_.row, l_.batch, width_)),
        dx_(grid_in(own_.dx, d_.x ? most_rows_ : 0, l_.inputs)),
        du_(grid_in(own_.du, l_.feedback ? most_rows_ : 0, l_.fed)) {}

  void run() {
    if (d_.x) pack(packs_.input, l_.input, gate_rows_, l_.inputs);
    pack(packs_.recurrent, l_.recurrent, gate_rows_, l_.fed);
    if (l_.feedback) pack(packs_.feedback, l_.feedback, l_.fed, l_.hidden);
    for (Index turn = chunks_ - 1; turn >= 0; --turn) {
      const Chunk now = chunk(turn);
      if (d_.input) own_.x.shape(*l_.kernels, now.rows, l_.inputs);
      if (d_.recurrent) own_.u.shape(*l_.kernels, now.rows, l_.fed);
      if (d_.feedback) own_.h.shape(*l_.kernels, now.rows, l_.hidden);
      share(l_.batch, kThreadRows, [&](Index first, Index end) {
        if (l_.gates) rebuild_factors(now, first, end);
        for (Index at = now.steps - 1; at >= 0; --at) step(now, step_of(now, at), first, end);
      });
      if (d_.x) share(now.rows, 12, [&](Index first, Index end) { reach_input(now, first, end); });
      share(gate_rows_, 48, [&](Index first, Index end) { reach_weights(now, first, end); });
      if (!d_.feedback) continue;
      share(l_.fed, 12, [&](Index first, Index end) {
        own_.h.accumulate(du_.from(0, first), end - first, d_.feedback.from(first));
      });
    }
  }

 private:
  void pack(Matrix& matrix, Grid weights, Index outputs, Index inputs) {
    if (packed_) return;
    matrix.shape(*l_.kernels, outputs, inputs);
    share(outputs, 16, [&](Index first, Index end) {
      for (Index row = first; row < end; ++row) matrix.set_term(row, weights[row]);
    });
  }

  // The full tape holds the gates alone, from which c follows without a matrix product.
  void rebuild_factors(const Chunk& chunk, Index first, Index end) {
    for (Index row = first; row < end; ++row) std::copy_n(mark(chunk, row), width_, c_[row]);
    for (Index turn = 0; turn < chunk.steps; ++turn) {
      const Index step = step_of(chunk, turn), start = l_.starts[step];
      for (Index row = first; row < std::min(end, rows_at(step)); ++row) {
        kernels_.advance(l_.gates[start + row], width_, c_[row], unused_h_[first],
                         factors_[start + row - chunk.first_row]);
      }
    }
  }

  void step(const Chunk& chunk, Index step, Index first, Index end) {
    if ((end = std::min(end, rows_at(step))) <= first) return;
    const Index start = l_.starts[step], within = start - chunk.first_row, before = step + (l_.reverse ? 1 : -1);
    if (l_.feedback) {
      for (Index row = first; row < end; ++row) {
        if (d_.u) add(d_.u[start + row], l_.fed, carried_.u[row]);
        std::copy_n(carried_.u[row], l_.fed, du_[within + row]);
      }
      packs_.feedback.multiply(carried_.u.from(first), end - first, carried_.h.from(first), carried_.h.from(first));
    }
    for (Index row = first; row < end; ++row) {
      if (d_.h) add(d_.h[start + row], l_.hidden, carried_.h[row]);
      if (l_.compact) l_.kernels->expand(compact_row(start + row), kernels_.factors, width_, factors_[within + row]);
      kernels_.retreat(factors_[within + row], width_, carried_.h[row], carried_.c[row]);
      if (l_.feedback) std::fill_n(carried_.h[row], width_, 0.0f);

      if (d_.input) own_.x.set_term(within + row, l_.x[start + row]);
      if (d_.feedback) own_.h.set_term(within + row, l_.h[start + row]);
      if (!d_.recurrent) continue;
      own_.u.set_term(within + row, row < rows_at(before) ? l_.u[l_.starts[before] + row] : l_.first_u[row]);
    }
    packs_.recurrent.multiply(factors_.from(within + first, first_recurrent_), end - first, {}, carried_.u.from(first));
  }

  void reach_input(const Chunk& chunk, Index first, Index end) {
    packs_.input.multiply(factors_.from(first), end - first, {}, dx_.from(first));
    for (Index row = first; row < end; ++row) std::copy_n(dx_[row], l_.inputs, d_.x[chunk.first_row + row]);
  }

  // For a range of the gates' rows.
  void reach_weights(const Chunk& chunk, Index first, Index end) {
    const Grid inputs = factors_.from(0, first), recurrent = factors_.from(0, first_recurrent_ + first);
    if (d_.input) own_.x.accumulate(inputs, end - first, d_.input.from(first));
    if (d_.recurrent) own_.u.accumulate(recurrent, end - first, d_.recurrent.from(first));
    for (Index row = 0; d_.bias && row < chunk.rows; ++row) {
      add(inputs[row], end - first, d_.bias + first);
      if (end == gate_rows_) add(factors_[row] + end, first_recurrent_, d_.bias + end);
    }
  }

  const Gradients& d_;
  const Carried& carried_;
  const Grid factors_, c_, unused_h_, dx_, du_;
};

}  // namespace

void forward(const Lesson& lesson, const float* bias, const Carried& state, Packs* kept) {
  Forward(lesson, bias, state, kept).run();
}

void backward(const Lesson& lesson, const Gradients& gradients, const Carried& carried, Packs* kept) {
  Backward(lesson, gradients, carried, kept).run();
}

}  // namespace leanlstm
