#include "training/spans.h"

namespace leanlstm {
namespace {

// In the backward pass, where memory peaks, the levels of a larger stack pack their weights again for each span.
constexpr Index kKeptWeights = 1 << 20;

void drop_out(const Level& level, Index first_row, Index rows, Grid from, Grid to) {
  const Index width = level.lesson.inputs;
  for (Index row = 0; row < rows; ++row) {
    const std::uint8_t* kept = level.kept + (first_row + row) * width;
    const float *value = from[row], scale = level.scale;
    float* result = to[row];
    for (Index at = 0; at < width; ++at) result[at] = value[at] * kept[at] * scale;
  }
}

class Spans {
 public:
  Spans(const std::vector<Level>& levels, Index span_steps, Grid x)
      : levels_(levels),
        whole_(levels[0].lesson),
        length_(span_steps),
        most_rows_(whole_.starts[std::min(whole_.steps, span_steps)]),
        x_(x),
        own_(levels.size()) {
    Index weights = 0;
    for (const Level& level : levels) weights += level.lesson.gate_rows() * (level.lesson.inputs + level.lesson.fed);
    keeps_packs_ = levels.size() == 1 || weights <= kKeptWeights;
  }

  void forward(Grid y) {
    for (Index turn = 0; turn < count(); ++turn) {
      begin(turn);
      for (const Level& level : levels_) {
        copy_rows(level.state.u, level.lesson.fed, level.first_u.from(turn * whole_.batch));
        copy_rows(level.state.c, level.lesson.hidden, level.first_c.from(turn * whole_.batch));
      }
      run(turn, y.from(first_row_));
    }
  }

  void backward(Grid d_y, Grid d_x) {
    for (Index turn = count() - 1; turn >= 0; --turn) {
      begin(turn);
      for (const Level& level : levels_) {
        copy_rows(level.first_u.from(turn * whole_.batch), level.lesson.fed, level.state.u);
        copy_rows(level.first_c.from(turn * whole_.batch), level.lesson.hidden, level.state.c);
      }
      run(turn, {});
      Grid given = d_y ? d_y.from(first_row_) : Grid{};
      for (Index index = levels_.size() - 1; index >= 0; --index) {
        const Level& level = levels_[index];
        Own& own = own_[index];
        Gradients d = level.gradients;
        (level.lesson.feedback ? d.u : d.h) = given;
        d.x = index ? grid_in(between_[index % 2], most_rows_, level.lesson.inputs)
              : d_x ? d_x.from(first_row_)
                    : Grid{};
        leanlstm::backward(own.span, d, level.carried, keeps_packs_ ? &own.backward : nullptr);
        if (level.kept && d.x) drop_out(level, first_row_, rows(), d.x, d.x);
        given = d.x;
      }
    }
  }

 private:
  struct Own {
    Lesson span;
    Packs forward, backward;
    FloatBlock x, h, u, gates, marks;
  };

  Index count() const { return ceil_div(whole_.steps, length_); }
  Index rows() const { return starts_.back(); }

  void copy_rows(Grid from, Index width, Grid to) const {
    for (Index row = 0; row < whole_.batch; ++row) std::copy_n(from[row], width, to[row]);
  }

  // Turns go in the order in which the cells meet the spans.
  void begin(Index turn) {
    const Index first = (whole_.reverse ? count() - 1 - turn : turn) * length_;
    first_row_ = whole_.starts[first];
    starts_.assign(whole_.starts + first, whole_.starts + std::min(whole_.steps, first + length_) + 1);
    for (std::int64_t& start : starts_) start -= first_row_;
  }

  // Runs the span through all levels: into `y` or, if that is null, with their tapes.
  void run(Index turn, Grid y) {
    Grid x = x_.from(first_row_);
    for (std::size_t index = 0; index < levels_.size(); ++index) {
      const Level& level = levels_[index];
      Own& own = own_[index];
      Lesson& l = own.span = level.lesson;
      l.starts = starts_.data(), l.steps = starts_.size() - 1, l.batch = starts_[1];
      l.first_u = level.first_u.from(turn * whole_.batch);
      l.x = level.kept ? grid_in(own.x, most_rows_, l.inputs) : x;
      if (level.kept) drop_out(level, first_row_, rows(), x, l.x);
      l.u = x = y && index + 1 == levels_.size() ? y : grid_in(own.u, most_rows_, l.fed);
      l.h = l.feedback ? grid_in(own.h, most_rows_, l.hidden) : l.u;
      if (!y) {
        l.gates = grid_in(own.gates, most_rows_, kSums * l.width());
        own.marks.reserve(ceil_div(std::min(whole_.steps, length_), l.chunk_steps) * whole_.batch * l.width());
        l.marks = own.marks.data();
      }
      leanlstm::forward(l, level.bias, level.state, y || keeps_packs_ ? &own.forward : nullptr);
    }
  }

  const std::vector<Level>& levels_;
  const Lesson& whole_;
  const Index length_, most_rows_;  // blocks are made for the longest span, so that none has to grow
  const Grid x_;
  std::vector<Own> own_;
  bool keeps_packs_;
  FloatBlock between_[2];
  std::vector<std::int64_t> starts_;
  Index first_row_ = 0;
};

}  // namespace

void forward_in_spans(const std::vector<Level>& levels, Index span_steps, Grid x, Grid y) {
  Spans(levels, span_steps, x).forward(y);
}

void backward_in_spans(const std::vector<Level>& levels, Index span_steps, Grid x, Grid d_y, Grid d_x) {
  Spans(levels, span_steps, x).backward(d_y, d_x);
}

}  // namespace leanlstm
