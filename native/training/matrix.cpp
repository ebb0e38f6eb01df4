#include "training/matrix.h"

namespace leanlstm {
namespace {

// A block of terms keeps a panel in L1, and one of rows and outputs keeps both their sides in L2.
constexpr Index kTermsAtOnce = 192, kRowsAtOnce = 96, kOutputsAtOnce = 1024;

void transpose_four_by_four(Grid from, Grid to) {
  using Four = float __attribute__((vector_size(16)));
  Four a, b, c, d;
  std::memcpy(&a, from[0], 16), std::memcpy(&b, from[1], 16), std::memcpy(&c, from[2], 16),
      std::memcpy(&d, from[3], 16);
  // In two steps, each of which compilers know as one shuffle.
  const Four low{a[0], b[0], a[1], b[1]}, high{a[2], b[2], a[3], b[3]};
  const Four later_low{c[0], d[0], c[1], d[1]}, later_high{c[2], d[2], c[3], d[3]};
  const Four columns[] = {{low[0], low[1], later_low[0], later_low[1]},
                          {low[2], low[3], later_low[2], later_low[3]},
                          {high[0], high[1], later_high[0], later_high[1]},
                          {high[2], high[3], later_high[2], later_high[3]}};
  for (Index at = 0; at < 4; ++at) std::memcpy(to[at], &columns[at], 16);
}

}  // namespace

void Matrix::shape(const Kernels& kernels, Index terms, Index outputs) {
  kernels_ = &kernels;
  terms_ = terms;
  outputs_ = outputs;
  padded_ = round_up(outputs, kernels.lanes);
  panel_ = kPanelVectors * kernels.lanes;
  depth_ = round_up(ceil_div(terms, ceil_div(terms, kTermsAtOnce)), kLine / 4);
  values_.reserve(terms * padded_);
}

float* Matrix::place(Index term, Index first_output) const {
  const Index first = term / depth_ * depth_, depth = std::min(depth_, terms_ - first);
  return values_.data() + first * padded_ + first_output * depth +
         (term - first) * std::min(panel_, padded_ - first_output);
}

void Matrix::set_term(Index term, const float* outputs) {
  const Index whole = outputs_ / panel_ * panel_, apart = std::min(depth_, terms_ - term / depth_ * depth_) * panel_;
  float* to = place(term, 0);
  for (Index first = 0; first < whole; first += panel_, to += apart) {
    for (Index at = 0; at < panel_; at += 16) std::memcpy(to + at, outputs + first + at, 16 * sizeof(float));
  }
  if (whole == outputs_) return;
  to = place(term, whole);
  std::fill(std::copy(outputs + whole, outputs + outputs_, to), to + padded_ - whole, 0.0f);
}

void Matrix::set_transposed(Index first_term, Index end_term, Grid source) {
  for (Index first = 0; first < outputs_; first += panel_) {
    const Index width = std::min(panel_, padded_ - first), count = std::min(panel_, outputs_ - first);
    for (Index term = first_term; term < end_term;) {
      // A cache line of each row at a time: rows a power of two apart would push each other out of L1.
      const Index terms = std::min(end_term - term, 16 - term % 16);
      float* to = place(term, first);
      if (count < width) std::fill_n(to, terms * width, 0.0f);
      Index output = 0;
      for (; terms % 4 == 0 && output + 4 <= count; output += 4) {
        for (Index at = 0; at < terms; at += 4) {
          transpose_four_by_four(source.from(first + output, term + at), {to + at * width + output, width});
        }
      }
      for (; output < count; ++output) {
        const float* from = source[first + output] + term;
        for (Index at = 0; at < terms; ++at) to[at * width + output] = from[at];
      }
      term += terms;
    }
  }
}

template <bool kTransposed>
void Matrix::product(Grid left, Index rows, Grid addend, Grid out) const {
  if (rows == 0) return;
  const auto multiply = kTransposed ? kernels_->multiply_transposed : kernels_->multiply;
  const Index panels = ceil_div(padded_, panel_), together = kOutputsAtOnce / panel_;
  const Index block = round_up(ceil_div(rows, ceil_div(rows, kRowsAtOnce)), 6);
  for (Index row = 0; row < rows; row += block) {
    for (Index panel = 0; panel < panels; panel += together) {
      for (Index term = 0; term < terms_; term += depth_) {
        Factor factor{};
        factor.inputs = std::min(depth_, terms_ - term);
        factor.outputs = outputs_;
        factor.weights = values_.data() + term * padded_;
        const Grid operand = kTransposed ? left.from(term, row) : left.from(row, term), before = term ? out : addend;
        multiply({&factor,
                  {operand.data, operand.stride * Index(sizeof(float)), nullptr},
                  std::min(block, rows - row),
                  panel,
                  std::min(panels, panel + together),
                  false,
                  {before ? before[row] : nullptr, before.stride},
                  out[row],
                  out.stride});
      }
    }
  }
}

void Matrix::multiply(Grid left, Index rows, Grid addend, Grid out) const { product<false>(left, rows, addend, out); }
void Matrix::accumulate(Grid left, Index rows, Grid out) const { product<true>(left, rows, out, out); }

}  // namespace leanlstm
