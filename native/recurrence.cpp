#include "recurrence.h"

#include <algorithm>

namespace leanlstm {
namespace {

constexpr Index kBlockRows = 96;      // a larger batch runs in blocks, whose state and gates stay in cache
constexpr Index kFusedFloats = 4096;  // gates that are activated as soon as they are summed, while still in L1

Index block_rows(const CellShare& share) {
  const Index rows = share.end_row - share.first_row;
  return rows <= kBlockRows ? rows : std::min(kBlockRows, round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), 2));
}

// Chunks are of equal length, since a short last one would read all the input weights for a few rows.
Index chunk_steps(const CellShare& share) {
  const Index steps = share.end_step - share.first_step;
  const Index most = std::max<Index>(1, share.cell->chunk_rows / block_rows(share));
  return steps <= most ? steps : ceil_div(steps, ceil_div(steps, most));
}

struct Span {
  Index first, count;
};

// The values of a row that a slice writes out.
Span own_part(const CellShare& share, Index width) {
  const Index first = width * share.slice / share.slices;
  return {first, width * (share.slice + 1) / share.slices - first};
}

void copy_rows(const float* from, Index from_stride, float* to, Index to_stride, Index rows, Index width) {
  for (Index row = 0; row < rows; ++row) {
    std::memcpy(to + row * to_stride, from + row * from_stride, width * sizeof(float));
  }
}

}  // namespace

// A block of rows on its way through all the steps of a share.
class Recurrence::Block {
 public:
  Block(const Kernels& kernels, const CellShare& share, Recurrence& own, Recurrence& leader, Index first_row,
        std::int64_t& steps_done)
      : kernels_(kernels),
        share_(share),
        cell_(*share.cell),
        own_(own),
        leader_(leader),
        steps_done_(steps_done),
        first_row_(first_row),
        rows_(std::min(block_rows(share), share.end_row - first_row)),
        gates_stride_(row_stride(4 * cell_.hidden())),
        c_stride_(row_stride(cell_.hidden())),
        h_stride_(row_stride(cell_.outputs())),
        passed_stride_(row_stride(cell_.passed_on())),
        first_panel_(ceil_div(cell_.hidden(), kernels.lanes) * share.slice / share.slices),
        end_panel_(ceil_div(cell_.hidden(), kernels.lanes) * (share.slice + 1) / share.slices),
        fused_panels_(std::max<Index>(1, kFusedFloats / (rows_ * kPanelVectors * kernels.lanes))),
        passed_(own_part(share, cell_.passed_on())),
        h_(own.h_.data()) {}

  void run() {
    const Index hidden = cell_.hidden(), outputs = cell_.outputs();
    const Index first_unit = first_panel_ * kernels_.lanes;
    const Index units = std::min(hidden, end_panel_ * kernels_.lanes) - first_unit;
    float* outer_h = share_.h + first_row_ * outputs;
    float* outer_c = share_.c + first_row_ * hidden + first_unit;
    copy_rows(outer_h, outputs, h_, h_stride_, rows_, outputs);
    copy_rows(outer_c, hidden, own_.c_.data() + first_unit, c_stride_, rows_, units);
    if (!cell_.shared.empty()) apply(cell_.shared, h_, h_stride_, rows_, own_.shared_.data(), passed_stride_);

    const Index steps = share_.end_step - share_.first_step, chunk = chunk_steps(share_);
    for (Index done = 0; done < steps; done += chunk) {
      const Index count = std::min(chunk, steps - done);
      run_chunk(cell_.reverse ? share_.end_step - done - count : share_.first_step + done, count);
    }

    const Span own = own_part(share_, outputs);
    copy_rows(h_ + own.first, h_stride_, outer_h + own.first, outputs, rows_, own.count);
    copy_rows(own_.c_.data() + first_unit, c_stride_, outer_c, hidden, rows_, units);
  }

 private:
  Index rows_at(Index step) const {
    const std::int64_t* starts = share_.attendance.starts;
    return starts ? std::clamp<Index>(starts[step + 1] - starts[step] - first_row_, 0, rows_) : rows_;
  }

  void run_chunk(Index first_step, Index steps) {
    Index total_rows = 0;
    for (Index step = first_step; step < first_step + steps; ++step) total_rows += rows_at(step);
    const bool remembers = !cell_.memo.empty();
    float* gates = own_.gates_.data();
    if (remembers ? look_up_inputs(first_step, steps) : take_inputs(first_step, steps, total_rows)) {
      own_.chains_.advance();
      own_.chains_.finish(first_panel_, end_panel_, false, {cell_.bias}, gates, gates_stride_);
    }

    for (Index turn = 0, rows_done = 0; turn < steps; ++turn) {
      const Index step = first_step + (cell_.reverse ? steps - 1 - turn : turn), rows = rows_at(step);
      if (!rows) continue;
      const Index first = cell_.reverse ? total_rows - rows_done - rows : rows_done;
      if (remembers) {
        run_step(step, rows, {nullptr, 0, own_.addends_.data() + first}, own_.found_gates_.data());
      } else {
        run_step(step, rows, {gates + first * gates_stride_, gates_stride_}, gates + first * gates_stride_);
      }
      rows_done += rows;
    }
  }

  // Hands a chunk's rows to the input map, and returns their number.
  Index take_inputs(Index first_step, Index steps, Index total_rows) {
    ChainRunner& chains = own_.chains_;
    const Sequence& x = share_.x;
    if (!share_.attendance.starts && (rows_ == 1 || x.step_stride == rows_ * x.row_stride)) {
      const Index stride = rows_ == 1 ? x.step_stride : x.row_stride;
      chains.start_with(kernels_, cell_.input, x.at(first_step, first_row_), stride, total_rows);
    } else {
      chains.start(kernels_, cell_.input);
      for (Index step = first_step; step < first_step + steps; ++step) {
        chains.append(x.at(step, first_row_), x.row_stride, rows_at(step));
      }
    }
    return total_rows;
  }

  // The same for the rows that the memo lacks. It notes for every row where its gates are, or will be.
  Index look_up_inputs(Index first_step, Index steps) {
    own_.chains_.start(kernels_, cell_.input);
    const float** addend = own_.addends_.data();
    Index missing = 0;
    for (Index step = first_step; step < first_step + steps; ++step) {
      for (Index row = 0, rows = rows_at(step); row < rows; ++row, ++addend) {
        const float* x = share_.x.at(step, first_row_ + row);
        if ((*addend = cell_.memo.find(kernels_, x))) continue;
        own_.chains_.append(x, 0, 1);
        *addend = own_.gates_.data() + missing++ * gates_stride_;
      }
    }
    return missing;
  }

  void run_step(Index step, Index rows, const Addend& from_input, float* gates) {
    const Attendance& attendance = share_.attendance;
    const std::uint8_t* live = attendance.mask ? attendance.mask + step * attendance.batch + first_row_ : nullptr;
    // Two buffers take turns, so that one slice can write the new h while another still reads the old.
    const bool odd = ++steps_done_ & 1, shares = !cell_.shared.empty();
    float* fresh = leader_.fresh_[odd].data();

    ChainRunner& chains = own_.chains_;
    chains.start_with(kernels_, cell_.recurrent, shares ? own_.shared_.data() : h_, passed_stride_, rows);
    chains.advance();
    // Every other step reads the weights backwards, and so begins with those that are still in cache.
    for (Index left = end_panel_ - first_panel_; left > 0; left -= fused_panels_) {
      const Index count = std::min(left, fused_panels_);
      const Index first = odd ? end_panel_ - left : first_panel_ + left - count;
      chains.finish(first, first + count, !odd, from_input, gates, gates_stride_);
      kernels_.step(
          {gates, gates_stride_, own_.c_.data(), fresh, c_stride_, rows, cell_.hidden(), first, first + count, live});
    }
    if (share_.slices > 1) meet(share_.progress, share_.slices, share_.slice, steps_done_);
    if (!cell_.projection.empty()) {
      fresh = apply(cell_.projection, fresh, c_stride_, rows, own_.projected_.data(), h_stride_);
    }
    keep(rows, live, fresh);
    pass_on(step, rows, live,
            shares ? apply(cell_.shared, h_, h_stride_, rows, own_.shared_.data(), passed_stride_) : h_);
  }

  float* apply(const Chain& chain, const float* x, Index x_stride, Index rows, float* out, Index out_stride) {
    ChainRunner& chains = own_.chains_;
    chains.start_with(kernels_, chain, x, x_stride, rows);
    chains.advance();
    chains.finish(0, panel_count(kernels_, chain.outputs()), false, {}, out, out_stride);
    return out;
  }

  // Makes `fresh` the state of the rows that took part.
  void keep(Index rows, const std::uint8_t* live, float* fresh) {
    if (!live && !share_.attendance.starts) {
      h_ = fresh;
      return;
    }
    for (Index row = 0; row < rows; ++row) {
      if (!live || live[row]) std::copy_n(fresh + row * h_stride_, cell_.outputs(), h_ + row * h_stride_);
    }
  }

  void pass_on(Index step, Index rows, const std::uint8_t* live, const float* values) {
    float* y = share_.y.at(step, first_row_) + passed_.first;
    for (Index row = 0; row < rows; ++row, y += share_.y.row_stride, values += passed_stride_) {
      !live || live[row] ? std::copy_n(values + passed_.first, passed_.count, y) : std::fill_n(y, passed_.count, 0.0f);
    }
  }

  const Kernels& kernels_;
  const CellShare& share_;
  const Cell& cell_;
  Recurrence &own_, &leader_;
  std::int64_t& steps_done_;
  const Index first_row_, rows_, gates_stride_, c_stride_, h_stride_, passed_stride_;
  const Index first_panel_, end_panel_, fused_panels_;
  const Span passed_;
  float* h_;
};

void Recurrence::reserve(const CellShare& share) {
  const Cell& cell = *share.cell;
  const Index rows = block_rows(share), chunk_rows = rows * chunk_steps(share);
  chains_.reserve(cell.input, chunk_rows);
  chains_.reserve(cell.recurrent, rows);
  chains_.reserve(cell.projection, rows);
  chains_.reserve(cell.shared, rows);
  if (!cell.shared.empty()) shared_.reserve(rows * row_stride(cell.passed_on()));
  if (!cell.memo.empty()) {
    addends_.reserve(chunk_rows);
    found_gates_.reserve(rows * row_stride(4 * cell.hidden()));
  }
  gates_.reserve(chunk_rows * row_stride(4 * cell.hidden()));
  for (Buffer<float>* buffer : {&c_, &fresh_[0], &fresh_[1]}) buffer->reserve(rows * row_stride(cell.hidden()));
  for (Buffer<float>* buffer : {&h_, &projected_}) buffer->reserve(rows * row_stride(cell.outputs()));
}

void Recurrence::run(const Kernels& kernels, const CellShare& share, Recurrence& leader) {
  const Index rows = block_rows(share);
  const KernelMode mode;
  std::int64_t steps_done = 0;
  for (Index row = share.first_row; row < share.end_row; row += rows) {
    Block(kernels, share, *this, leader, row, steps_done).run();
  }
}

}  // namespace leanlstm
