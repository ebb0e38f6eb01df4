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
        first_panel_(ceil_div(cell_.hidden(), kernels.lanes) * share.slice / share.slices),
        end_panel_(ceil_div(cell_.hidden(), kernels.lanes) * (share.slice + 1) / share.slices),
        fused_panels_(std::max<Index>(1, kFusedFloats / (rows_ * kPanelVectors * kernels.lanes))),
        first_output_(cell_.outputs() * share.slice / share.slices),
        own_outputs_(cell_.outputs() * (share.slice + 1) / share.slices - first_output_),
        h_(own.h_.data()) {}

  void run() {
    const Index hidden = cell_.hidden(), outputs = cell_.outputs();
    const Index first_unit = first_panel_ * kernels_.lanes;
    const Index units = std::min(hidden, end_panel_ * kernels_.lanes) - first_unit;
    float* outer_h = share_.h + first_row_ * outputs;
    float* outer_c = share_.c + first_row_ * hidden + first_unit;
    copy_rows(outer_h, outputs, h_, h_stride_, rows_, outputs);
    copy_rows(outer_c, hidden, own_.c_.data() + first_unit, c_stride_, rows_, units);

    const Index steps = share_.end_step - share_.first_step, chunk = chunk_steps(share_);
    for (Index done = 0; done < steps; done += chunk) {
      const Index count = std::min(chunk, steps - done);
      run_chunk(cell_.reverse ? share_.end_step - done - count : share_.first_step + done, count);
    }

    copy_rows(h_ + first_output_, h_stride_, outer_h + first_output_, outputs, rows_, own_outputs_);
    copy_rows(own_.c_.data() + first_unit, c_stride_, outer_c, hidden, rows_, units);
  }

 private:
  Index rows_at(Index step) const {
    const std::int64_t* starts = share_.attendance.starts;
    return starts ? std::clamp<Index>(starts[step + 1] - starts[step] - first_row_, 0, rows_) : rows_;
  }

  void run_chunk(Index first_step, Index steps) {
    ChainRunner& chains = own_.chains_;
    const Sequence& x = share_.x;
    Index total_rows = 0;
    for (Index step = first_step; step < first_step + steps; ++step) total_rows += rows_at(step);
    if (!share_.attendance.starts && (rows_ == 1 || x.step_stride == rows_ * x.row_stride)) {
      const Index stride = rows_ == 1 ? x.step_stride : x.row_stride;
      chains.start_with(kernels_, cell_.input, x.at(first_step, first_row_), stride, total_rows);
    } else {
      chains.start(kernels_, cell_.input);
      for (Index step = first_step; step < first_step + steps; ++step) {
        chains.append(x.at(step, first_row_), x.row_stride, rows_at(step));
      }
    }
    chains.advance();
    float* gates = own_.gates_.data();
    chains.finish(first_panel_, end_panel_, false, cell_.bias, 0, gates, gates_stride_);

    for (Index turn = 0, rows_done = 0; turn < steps; ++turn) {
      const Index step = first_step + (cell_.reverse ? steps - 1 - turn : turn), rows = rows_at(step);
      if (rows)
        run_step(step, rows, gates + (cell_.reverse ? total_rows - rows_done - rows : rows_done) * gates_stride_);
      rows_done += rows;
    }
  }

  void run_step(Index step, Index rows, float* gates) {
    const Attendance& attendance = share_.attendance;
    const std::uint8_t* live = attendance.mask ? attendance.mask + step * attendance.batch + first_row_ : nullptr;
    // Two buffers take turns, so that one slice can write the new h while another still reads the old.
    const bool odd = ++steps_done_ & 1;
    float* fresh = leader_.fresh_[odd].data();

    ChainRunner& chains = own_.chains_;
    chains.start_with(kernels_, cell_.recurrent, h_, h_stride_, rows);
    chains.advance();
    // Every other step reads the weights backwards, and so begins with those that are still in cache.
    for (Index left = end_panel_ - first_panel_; left > 0; left -= fused_panels_) {
      const Index count = std::min(left, fused_panels_);
      const Index first = odd ? end_panel_ - left : first_panel_ + left - count;
      chains.finish(first, first + count, !odd, gates, gates_stride_, gates, gates_stride_);
      kernels_.step(
          {gates, gates_stride_, own_.c_.data(), fresh, c_stride_, rows, cell_.hidden(), first, first + count, live});
    }
    if (share_.slices > 1) meet(share_.progress, share_.slices, share_.slice, steps_done_);
    publish(step, rows, live, cell_.projection.empty() ? fresh : project(fresh, rows));
  }

  float* project(const float* fresh, Index rows) {
    ChainRunner& chains = own_.chains_;
    chains.start_with(kernels_, cell_.projection, fresh, c_stride_, rows);
    chains.advance();
    chains.finish(0, panel_count(kernels_, cell_.outputs()), false, nullptr, 0, own_.projected_.data(), h_stride_);
    return own_.projected_.data();
  }

  // Makes `fresh` the state and the output of the rows that took part.
  void publish(Index step, Index rows, const std::uint8_t* live, float* fresh) {
    const bool some_sit_out = live || share_.attendance.starts;
    if (!some_sit_out) h_ = fresh;
    float* y = share_.y.at(step, first_row_) + first_output_;
    for (Index row = 0; row < rows; ++row, y += share_.y.row_stride, fresh += h_stride_) {
      if (live && !live[row]) {
        std::fill_n(y, own_outputs_, 0.0f);
        continue;
      }
      std::memcpy(y, fresh + first_output_, own_outputs_ * sizeof(float));
      if (some_sit_out) std::memcpy(h_ + row * h_stride_, fresh, cell_.outputs() * sizeof(float));
    }
  }

  const Kernels& kernels_;
  const CellShare& share_;
  const Cell& cell_;
  Recurrence &own_, &leader_;
  std::int64_t& steps_done_;
  const Index first_row_, rows_, gates_stride_, c_stride_, h_stride_;
  const Index first_panel_, end_panel_, fused_panels_, first_output_, own_outputs_;
  float* h_;
};

void Recurrence::reserve(const CellShare& share) {
  const Cell& cell = *share.cell;
  const Index rows = block_rows(share), chunk_rows = rows * chunk_steps(share);
  chains_.reserve(cell.input, chunk_rows);
  chains_.reserve(cell.recurrent, rows);
  chains_.reserve(cell.projection, rows);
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
