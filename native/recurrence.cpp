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

// The first panel of a slice.
Index slice_start(const CellShare& share, Index slice, Index lanes) {
  const Index panels = ceil_div(share.cell->hidden(), lanes), together = share.cell->panels_together(lanes);
  return std::min(panels, ceil_div(panels, together) * slice / share.slices * together);
}

struct Span {
  Index first, count;
};

// The values of a row that a slice writes out.
Span own_part(const CellShare& share, Index width) {
  const Index first = width * share.slice / share.slices;
  return {first, width * (share.slice + 1) / share.slices - first};
}

// Reads some of a cell's units from a row of the caller's. Null `places` mean that the two are alike.
void gather(const float* theirs, const std::int32_t* places, Span units, float* own) {
  if (!places) return void(std::copy_n(theirs + units.first, units.count, own + units.first));
  for (Index unit = units.first; unit < units.first + units.count; ++unit) own[unit] = theirs[places[unit]];
}

// The reverse, with zeros up to the next unit's place. Null `own` writes zeros alone.
void scatter(const float* own, const Cell& cell, const std::int32_t* places, Span units, float* theirs) {
  const Index end = units.first + units.count;
  if (!places) {
    own ? std::copy(own + units.first, own + end, theirs + units.first)
        : std::fill_n(theirs + units.first, units.count, 0.0f);
    return;
  }
  const auto edge = [&](Index unit) { return unit == 0 ? 0 : unit == cell.hidden() ? cell.width : places[unit]; };
  std::fill(theirs + edge(units.first), theirs + edge(end), 0.0f);
  if (!own) return;
#pragma GCC unroll 8
  for (Index unit = units.first; unit < end; ++unit) theirs[places[unit]] = own[unit];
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
        gates_stride_(row_stride(cell_.recurrent.outputs())),
        c_stride_(row_stride(cell_.hidden())),
        h_stride_(row_stride(cell_.outputs())),
        passed_stride_(row_stride(cell_.passed_on())),
        first_panel_(slice_start(share, share.slice, kernels.lanes)),
        end_panel_(slice_start(share, share.slice + 1, kernels.lanes)),
        fused_panels_(std::max<Index>(1, kFusedFloats / (rows_ * kPanelVectors * kernels.lanes))),
        passed_(own_part(share, cell_.passed_on())),
        h_(own.h_.data()) {}

  void run() {
    // Without a step the slices would never meet, and one would write h back while another still read it.
    if (!has_steps()) return;
    const Index first_unit = first_panel_ * kernels_.lanes, h_width = cell_.h_width();
    const Span units{first_unit, std::min(cell_.hidden(), end_panel_ * kernels_.lanes) - first_unit};
    float *outer_h = share_.h + first_row_ * h_width, *outer_c = share_.c + first_row_ * cell_.width;
    for (Index row = 0; row < rows_; ++row) {
      gather(outer_h + row * h_width, cell_.places, {0, cell_.outputs()}, h_ + row * h_stride_);
      gather(outer_c + row * cell_.width, cell_.places, units, own_.c_.data() + row * c_stride_);
    }
    if (!cell_.shared.empty()) apply(cell_.shared, h_, h_stride_, rows_, own_.shared_.data(), passed_stride_);

    const Index steps = share_.end_step - share_.first_step, chunk = chunk_steps(share_);
    for (Index done = 0; done < steps; done += chunk) {
      const Index count = std::min(chunk, steps - done);
      run_chunk(cell_.reverse ? share_.end_step - done - count : share_.first_step + done, count);
    }

    for (Index row = 0; row < rows_; ++row) {
      scatter(h_ + row * h_stride_, cell_, cell_.places, own_part(share_, cell_.outputs()), outer_h + row * h_width);
      scatter(own_.c_.data() + row * c_stride_, cell_, cell_.places, units, outer_c + row * cell_.width);
    }
  }

 private:
  Index rows_at(Index step) const {
    const std::int64_t* starts = share_.attendance.starts;
    return starts ? std::clamp<Index>(starts[step + 1] - starts[step] - first_row_, 0, rows_) : rows_;
  }

  bool has_steps() const {
    for (Index step = share_.first_step; step < share_.end_step; ++step) {
      if (rows_at(step)) return true;
    }
    return false;
  }

  void run_chunk(Index first_step, Index steps) {
    Index total_rows = 0;
    for (Index step = first_step; step < first_step + steps; ++step) total_rows += rows_at(step);
    const bool remembers = !cell_.memo.empty();
    float* gates = own_.gates_.data();
    if (remembers ? look_up_inputs(first_step, steps) : take_inputs(first_step, steps, total_rows)) {
      own_.chains_.advance();
      const bool plain = cell_.gate.empty();  // every slice of an H-LSTM needs its whole hidden layer
      const Index end = plain ? end_panel_ : panel_count(kernels_, cell_.input.outputs());
      own_.chains_.finish(plain ? first_panel_ : 0, end, false, {cell_.bias}, gates, gates_stride_);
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

  void run_step(Index step, Index rows, Addend addend, float* gates) {
    const Attendance& attendance = share_.attendance;
    const std::uint8_t* live = attendance.mask ? attendance.mask + step * attendance.batch + first_row_ : nullptr;
    // Two buffers take turns, so that one slice can write the new h while another still reads the old.
    const bool odd = ++steps_done_ & 1, shares = !cell_.shared.empty();
    float* fresh = leader_.fresh_[odd].data();

    ChainRunner& chains = own_.chains_;
    chains.start_with(kernels_, cell_.recurrent, shares ? own_.shared_.data() : h_, passed_stride_, rows);
    if (steps_done_ > 1) chains.expect_warm();
    chains.advance();
    Index stride = gates_stride_;
    if (!cell_.gate.empty()) {
      start_gate_map(rows, addend, gates);
      addend = {cell_.gate_bias};
      gates = own_.deep_gates_.data();
      stride = row_stride(cell_.gate.outputs());
    }
    const bool dynamic = !cell_.lower.empty();
    for (Index row = 0; dynamic && row < rows; ++row) kernels_.choose_tiles(watch(row), wide(row));
    // Every other step reads the weights backwards, and so begins with those that are still in cache.
    for (Index left = end_panel_ - first_panel_; left > 0; left -= fused_panels_) {
      const Index count = std::min(left, fused_panels_);
      const Index first = odd ? end_panel_ - left : first_panel_ + left - count;
      chains.finish(first, first + count, !odd, addend, gates, stride);
      for (Index row = 0; dynamic && row < rows; ++row) widen(row, first, first + count, !odd, gates + row * stride);
      const CellStep update{gates, stride,         own_.c_.data(), fresh,         c_stride_,
                            rows,  cell_.hidden(), first,          first + count, live};
      cell_.variant ? kernels_.step_variant(update, *cell_.variant) : kernels_.step(update);
    }
    for (Index row = 0; dynamic && row < rows; ++row) {
      if (!live || live[row]) kernels_.watch_cells(watch(row), wide(row), own_.c_.data() + row * c_stride_);
    }
    if (share_.slices > 1) meet(share_.progress, share_.slices, share_.slice, steps_done_);
    if (!cell_.projection.empty()) {
      fresh = apply(cell_.projection, fresh, c_stride_, rows, own_.projected_.data(), h_stride_);
    }
    keep(rows, live, fresh);
    pass_on(step, rows, live,
            shares ? apply(cell_.shared, h_, h_stride_, rows, own_.shared_.data(), passed_stride_) : h_);
  }

  Watch watch(Index row) const {
    const Index stride = cell_.memory_stride(), lanes = kernels_.lanes;
    return {&cell_.detector, share_.memory + (first_row_ + row) * kDetectorFields * stride, stride,
            first_panel_ * lanes, std::min(cell_.hidden(), end_panel_ * lanes)};
  }

  // A flag for each of this slice's tiles.
  std::uint8_t* wide(Index row) const { return own_.wide_.data() + row * ceil_div(cell_.hidden(), kTile); }

  // Adds the lower plane to those of one row's panels that lie in wide tiles.
  void widen(Index row, Index first, Index end, bool backwards, float* gates) const {
    const auto is_wide = [&](Index panel) { return wide(row)[(panel - first_panel_) * kernels_.lanes / kTile]; };
    while (first < end) {
      Index last = first;
      while (last < end && is_wide(last)) ++last;
      if (last > first) own_.chains_.add_to_row(cell_.lower.factors[0], row, first, last, backwards, gates);
      first = last + 1;
    }
  }

  // Finishes an H-LSTM's hidden layer in `sums`, and hands it to the gate map.
  void start_gate_map(Index rows, const Addend& from_input, float* sums) {
    ChainRunner& chains = own_.chains_;
    const Index width = cell_.gate.inputs();
    chains.finish(0, panel_count(kernels_, width), false, from_input, sums, gates_stride_);
    for (float* row = sums; row < sums + rows * gates_stride_; row += gates_stride_) {
      for (Index at = 0; at < width; ++at) row[at] = row[at] < 0 ? 0 : row[at];
    }
    chains.start_with(kernels_, cell_.gate, sums, gates_stride_, rows);
    chains.advance();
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
    for (Index row = 0; row < rows; ++row, values += passed_stride_) {
      const std::int32_t* places = share_.pads ? cell_.places : nullptr;
      scatter(!live || live[row] ? values : nullptr, cell_, places, passed_, share_.y.at(step, first_row_ + row));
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
  chains_.reserve(cell.gate, rows);
  chains_.reserve(cell.projection, rows);
  chains_.reserve(cell.shared, rows);
  if (!cell.shared.empty()) shared_.reserve(rows * row_stride(cell.passed_on()));
  if (!cell.memo.empty()) {
    addends_.reserve(chunk_rows);
    found_gates_.reserve(rows * row_stride(cell.recurrent.outputs()));
  }
  gates_.reserve(chunk_rows * row_stride(cell.recurrent.outputs()));
  if (!cell.lower.empty()) wide_.reserve(rows * ceil_div(cell.hidden(), kTile));
  if (!cell.gate.empty()) deep_gates_.reserve(rows * row_stride(cell.gate.outputs()));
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
