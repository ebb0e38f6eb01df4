#include "executor/recurrence.h"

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

// The first group of units of a slice.
Index slice_start(const CellShare& share, Index slice, Index lanes) {
  const Index groups = ceil_div(share.cell->hidden, lanes), together = share.cell->groups_together(lanes);
  return std::min(groups, ceil_div(groups, together) * slice / share.slices * together);
}

Index fused_groups(const Cell& cell, Index rows, Index lanes) {
  const Index together = cell.kind->gates == kPanelVectors ? 1 : kPanelVectors;
  return round_up(std::max<Index>(1, kFusedFloats / (rows * cell.kind->gates * lanes)), together);
}

bool runs_as_row(const CellShare& share) {
  return share.end_row - share.first_row == 1 && share.slices == 1 && !share.attendance.starts &&
         !share.attendance.mask && share.cell->is_narrow();
}

// What a thread has done, through all the blocks of its share.
struct Count {
  std::int64_t steps = 0, meetings = 0;
};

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
  const auto edge = [&](Index unit) { return unit == 0 ? 0 : unit == cell.hidden ? cell.width : places[unit]; };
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
        Count& count)
      : kernels_(kernels),
        kind_(kernels.cells[share.cell->kind - kKinds]),
        update_(share.cell->fast_activations ? kind_.fast : kind_.exact),
        share_(share),
        cell_(*share.cell),
        own_(own),
        leader_(leader),
        count_(count),
        first_row_(first_row),
        rows_(std::min(block_rows(share), share.end_row - first_row)),
        gates_stride_(row_stride(cell_.input.outputs())),
        c_stride_(row_stride(cell_.hidden)),
        h_stride_(row_stride(cell_.outputs())),
        passed_stride_(row_stride(cell_.passed_on())),
        first_group_(slice_start(share, share.slice, kernels.lanes)),
        end_group_(slice_start(share, share.slice + 1, kernels.lanes)),
        fused_groups_(fused_groups(cell_, rows_, kernels.lanes)),
        last_fused_((end_group_ - first_group_ - 1) / fused_groups_ * fused_groups_),
        passed_(own_part(share, cell_.passed_on())),
        h_(own.h_.data()) {}

  void run() {
    // Without a step the slices would never meet, and one would write h back while another still read it.
    if (!has_steps()) return;
    read_state();
    for (Index done = 0, chunk = chunk_steps(share_); done < steps(); done += chunk)
      run_chunk(chunk_after(done, chunk));
    write_state();
  }

  // Blocks of one row each, for which `runs_as_row` holds.
  template <Index N>
  static void run_rows(Block (&&blocks)[N]) {
    Index chunk = blocks[0].steps();
    for (Block& each : blocks) each.read_state(), chunk = std::min(chunk, chunk_steps(each.share_));
    for (Index done = 0; done < blocks[0].steps(); done += chunk) {
      RowSteps rows[N];
      for (Index n = 0; n < N; ++n) rows[n] = blocks[n].row_steps(blocks[n].chunk_after(done, chunk));
      blocks[0].update_.run_rows(rows, N);
      for (Block& each : blocks) each.pad(each.chunk_after(done, chunk));
    }
    for (Block& each : blocks) each.write_state();
  }

 private:
  Index steps() const { return share_.end_step - share_.first_step; }

  // The next steps, of which there are at `most` so many, once some are `done`.
  Span chunk_after(Index done, Index most) const {
    const Index count = std::min(most, steps() - done);
    return {cell_.reverse ? share_.end_step - done - count : share_.first_step + done, count};
  }

  Span own_units() const {
    const Index first = first_group_ * kernels_.lanes;
    return {first, std::min(cell_.hidden, end_group_ * kernels_.lanes) - first};
  }

  float* outer_h(Index row) const { return share_.h + (first_row_ + row) * cell_.h_width(); }
  float* outer_c(Index row) const { return share_.c + (first_row_ + row) * cell_.c_width(); }

  void read_state() {
    for (Index row = 0; row < rows_; ++row) {
      gather(outer_h(row), cell_.places, {0, cell_.outputs()}, h_ + row * h_stride_);
      if (cell_.c_width()) gather(outer_c(row), cell_.places, own_units(), own_.c_.data() + row * c_stride_);
    }
    if (!cell_.shared.empty()) apply(cell_.shared, h_, h_stride_, rows_, own_.shared_.data(), passed_stride_);
  }

  void write_state() const {
    for (Index row = 0; row < rows_; ++row) {
      scatter(h_ + row * h_stride_, cell_, cell_.places, own_part(share_, cell_.outputs()), outer_h(row));
      if (cell_.c_width()) scatter(own_.c_.data() + row * c_stride_, cell_, cell_.places, own_units(), outer_c(row));
    }
  }

  Index rows_at(Index step) const {
    const std::int64_t* starts = share_.attendance.starts;
    return starts ? std::clamp<Index>(starts[step + 1] - starts[step] - first_row_, 0, rows_) : rows_;
  }

  // The panel that begins with a group of units, or follows the last one.
  Index panel_at(Index group, Index gates) const {
    const Index outputs = gates * std::min(cell_.hidden, group * kernels_.lanes);
    return gates == kPanelVectors ? group : panel_count(kernels_, outputs);
  }

  bool has_steps() const {
    for (Index step = share_.first_step; step < share_.end_step; ++step) {
      if (rows_at(step)) return true;
    }
    return false;
  }

  // The input's share of the gates, for all the rows of a chunk.
  Addend sum_inputs(Span chunk, Index total_rows) {
    const bool remembers = !cell_.memo.empty();
    float* gates = own_.gates_.data();
    if (remembers ? look_up_inputs(chunk.first, chunk.count) : take_inputs(chunk.first, chunk.count, total_rows)) {
      own_.chains_.advance();
      const bool plain = cell_.gate.empty();  // every slice of an H-LSTM needs its whole hidden layer
      const Index first = plain ? panel_at(first_group_, cell_.kind->gates) : 0;
      const Index end = plain ? panel_at(end_group_, cell_.kind->gates) : panel_count(kernels_, cell_.input.outputs());
      own_.chains_.finish(first, end, false, {cell_.bias}, gates, gates_stride_);
    }
    return remembers ? Addend{nullptr, 0, own_.addends_.data()} : Addend{gates, gates_stride_};
  }

  void run_chunk(Span chunk) {
    Index total_rows = 0;
    for (Index step = chunk.first; step < chunk.first + chunk.count; ++step) total_rows += rows_at(step);
    const Addend inputs = sum_inputs(chunk, total_rows);
    for (Index turn = 0, rows_done = 0; turn < chunk.count; ++turn) {
      const Index step = chunk.first + (cell_.reverse ? chunk.count - 1 - turn : turn), rows = rows_at(step);
      if (!rows) continue;
      const Index first = cell_.reverse ? total_rows - rows_done - rows : rows_done;
      float* sums = own_.gates_.data() + first * gates_stride_;
      run_step(step, rows, inputs.rows ? Addend{nullptr, 0, inputs.rows + first} : Addend{sums, gates_stride_},
               inputs.rows || cell_.kind->sums_apart ? own_.step_sums_.data() : sums);
      rows_done += rows;
    }
  }

  bool pads() const { return share_.pads && cell_.places; }

  RowSteps row_steps(Span chunk) {
    const Factor& recurrent = cell_.recurrent.factors[0];
    float* y = pads() ? own_.unpadded_.data() : share_.y.at(chunk.first, first_row_);
    return {&recurrent,
            cell_.recurrent_bias,
            chunk.count,
            cell_.hidden,
            cell_.reverse,
            sum_inputs(chunk, chunk.count),
            h_,
            own_.c_.data(),
            y,
            pads() ? h_stride_ : share_.y.step_stride,
            kernels_.row_product(recurrent)};
  }

  void pad(Span chunk) {
    for (Index step = 0; pads() && step < chunk.count; ++step) {
      pass_on(chunk.first + step, 1, nullptr, own_.unpadded_.data() + step * h_stride_);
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
        if (share_.x.ids) {
          *addend = cell_.memo.results + share_.x.ids[share_.x.offset(step, first_row_ + row)] * cell_.memo.stride;
          continue;
        }
        const float* x = share_.x.at(step, first_row_ + row);
        if ((*addend = cell_.memo.find(kernels_, x))) continue;
        own_.chains_.append(x, 0, 1);
        *addend = own_.gates_.data() + missing++ * gates_stride_;
      }
    }
    return missing;
  }

  void run_step(Index step, Index rows, const Addend& from_input, float* sums) {
    const Attendance& attendance = share_.attendance;
    const Kind& kind = *cell_.kind;
    const std::uint8_t* live = attendance.mask ? attendance.mask + step * attendance.batch + first_row_ : nullptr;
    const bool shares = !cell_.shared.empty(), dynamic = cell_.is_watched();
    // Two buffers take turns, so that one slice can write the new h while another still reads the old.
    float* fresh = leader_.fresh_[++count_.steps & 1].data();
    CellStep update{sums, gates_stride_, own_.c_.data(), fresh, c_stride_, rows, cell_.hidden, 0, 0, live,
                    h_,   from_input,    false};
    Addend addend = kind.sums_apart ? Addend{cell_.recurrent_bias} : from_input;

    start(cell_.recurrent, shares ? own_.shared_.data() : h_, passed_stride_, rows);
    if (!cell_.gate.empty()) {
      start_gate_map(rows, addend, sums);
      addend = {cell_.gate_bias};
      update.gates = sums = own_.deep_gates_.data();
      update.gates_stride = row_stride(cell_.gate.outputs());
    }
    if (kind.later_gates) {
      update.h = leader_.staged_h_.data();
      run_stage(kind.gates - kind.later_gates, addend, sums, update);
      start(cell_.later, update.h, c_stride_, rows);
      update.h = fresh;
      update.later = true;
    }
    for (Index row = 0; dynamic && row < rows; ++row) kernels_.choose_tiles(watch(row), wide(row));
    run_stage(kind.later_gates ? kind.later_gates : kind.gates, addend, sums, update);
    for (Index row = 0; dynamic && row < rows; ++row) {
      if (!live || live[row]) kernels_.watch_cells(watch(row), wide(row), own_.c_.data() + row * c_stride_);
    }
    if (!cell_.projection.empty()) {
      fresh = apply(cell_.projection, fresh, c_stride_, rows, own_.projected_.data(), h_stride_);
    }
    keep(rows, live, fresh);
    pass_on(step, rows, live,
            shares ? apply(cell_.shared, h_, h_stride_, rows, own_.shared_.data(), passed_stride_) : h_);
  }

  __attribute__((always_inline)) void start(const Chain& chain, const float* x, Index stride, Index rows) {
    own_.chains_.start_with(kernels_, chain, x, stride, rows);
    if (count_.steps > 1) own_.chains_.expect_warm();
    own_.chains_.advance();
  }

  // Finishes the product that was started, which gives so many `gates`, and updates this slice's units from it.
  // Every other step reads the weights backwards, and so begins with those that are still in cache.
  __attribute__((always_inline)) void run_stage(Index gates, const Addend& addend, float* sums, CellStep& update) {
    const bool backwards = !(count_.steps & 1);
    const Index stride = update.gates_stride;
    if (cell_.has_fixed_gate()) {
      own_.chains_.finish_with(cell_.lower.factors[0], first_group_ / kPanelVectors,
                               ceil_div(end_group_, kPanelVectors), own_.residual_.data(), c_stride_);
    }
    for (Index done = 0, groups = end_group_ - first_group_; done < groups; done += fused_groups_) {
      const Index first = first_group_ + (backwards ? last_fused_ - done : done);
      const Index end = std::min(end_group_, first + fused_groups_);
      own_.chains_.finish(panel_at(first, gates), panel_at(end, gates), backwards, addend, sums, stride);
      for (Index row = 0; !cell_.lower.empty() && row < update.rows; ++row) {
        cell_.is_watched() ? widen(row, first, end, sums + row * stride)
                           : widen_gate(row, first, end, sums + row * stride);
      }
      update.first_group = first, update.end_group = end;
      cell_.variant ? kind_.step_variant(update, *cell_.variant) : update_.step(update);
    }
    if (share_.slices > 1) meet(share_.progress, share_.slices, share_.slice, ++count_.meetings);
  }

  Watch watch(Index row) const {
    const Index stride = cell_.memory_stride(), lanes = kernels_.lanes;
    return {&cell_.detector, share_.memory + (first_row_ + row) * kDetectorFields * stride, stride,
            first_group_ * lanes, std::min(cell_.hidden, end_group_ * lanes)};
  }

  // A flag for each of this slice's tiles.
  std::uint8_t* wide(Index row) const { return own_.wide_.data() + row * ceil_div(cell_.hidden, kTile); }

  // Adds the lower plane to those of one row's panels that lie in wide tiles.
  void widen(Index row, Index first, Index end, float* gates) const {
    const auto next_with = [&](bool is_wide, Index panel) {
      while (panel < end && bool(wide(row)[(panel - first_group_) * kernels_.lanes / kTile]) != is_wide) ++panel;
      return panel;
    };
    for (first = next_with(true, first); first < end;) {
      const Index last = next_with(false, first), next = next_with(true, last);
      own_.chains_.add_to_row(cell_.lower.factors[0], row, first, last, next < end ? next : -1, gates);
      first = next;
    }
  }

  // Adds the residual of a fixed gate to one row's groups.
  void widen_gate(Index row, Index first, Index end, float* gates) const {
    for (Index lanes = kernels_.lanes, unit = first * lanes; unit < end * lanes; unit += lanes) {
      const Index count = std::min(lanes, cell_.hidden - unit);
      const float* from = own_.residual_.data() + row * c_stride_ + unit;
      float* to = gates + unit * cell_.kind->gates + cell_.detector.gate * count;
      for (Index at = 0; at < count; ++at) to[at] += from[at];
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
  const CellKernels& kind_;
  const UpdateKernels& update_;
  const CellShare& share_;
  const Cell& cell_;
  Recurrence &own_, &leader_;
  Count& count_;
  const Index first_row_, rows_, gates_stride_, c_stride_, h_stride_, passed_stride_;
  const Index first_group_, end_group_, fused_groups_, last_fused_;
  const Span passed_;
  float* h_;
};

void Recurrence::reserve(const CellShare& share) {
  const Cell& cell = *share.cell;
  const Index rows = block_rows(share), steps = share.end_step - share.first_step;
  const Index chunk_rows = std::min(rows * steps, std::max(rows, cell.chunk_rows));  // no shorter call needs more
  chains_.reserve(cell.input, chunk_rows);
  chains_.reserve(cell.recurrent, rows);
  chains_.reserve(cell.later, rows);
  chains_.reserve(cell.gate, rows);
  chains_.reserve(cell.projection, rows);
  chains_.reserve(cell.shared, rows);
  if (!cell.shared.empty()) shared_.reserve(rows * row_stride(cell.passed_on()));
  if (!cell.memo.empty()) addends_.reserve(chunk_rows);
  if (!cell.memo.empty() || cell.kind->sums_apart) step_sums_.reserve(rows * row_stride(cell.input.outputs()));
  if (cell.places && rows == 1) unpadded_.reserve(chunk_rows * row_stride(cell.outputs()));
  if (!cell.later.empty()) staged_h_.reserve(rows * row_stride(cell.hidden));
  gates_.reserve(chunk_rows * row_stride(cell.input.outputs()));
  if (cell.has_fixed_gate()) residual_.reserve(rows * row_stride(cell.hidden));
  if (cell.is_watched()) wide_.reserve(rows * ceil_div(cell.hidden, kTile));
  if (!cell.gate.empty()) deep_gates_.reserve(rows * row_stride(cell.gate.outputs()));
  for (Buffer<float>* buffer : {&c_, &fresh_[0], &fresh_[1]}) buffer->reserve(rows * row_stride(cell.hidden));
  for (Buffer<float>* buffer : {&h_, &projected_}) buffer->reserve(rows * row_stride(cell.outputs()));
}

void Recurrence::run(const Kernels& kernels, const CellShare& share, Recurrence& leader) {
  const Index rows = block_rows(share);
  const KernelMode mode;
  Count count;
  if (runs_as_row(share)) return Block::run_rows({Block(kernels, share, *this, leader, share.first_row, count)});
  for (Index row = share.first_row; row < share.end_row; row += rows) {
    Block(kernels, share, *this, leader, row, count).run();
  }
}

void Recurrence::run_in_turn(const Kernels& kernels, const CellShare& first, const CellShare& second,
                             Recurrence& other) {
  const KernelMode mode;
  Count count;
  Block::run_rows({Block(kernels, first, *this, *this, first.first_row, count),
                   Block(kernels, second, other, other, second.first_row, count)});
}

bool take_turns(const CellShare& first, const CellShare& second) {
  const Cell &one = *first.cell, &other = *second.cell;
  return one.takes_turns && other.takes_turns && runs_as_row(first) && runs_as_row(second) &&
         one.hidden == other.hidden && one.fast_activations == other.fast_activations;
}

}  // namespace leanlstm
