// Applies a linear map, which is a chain of factors. Callers do not know what is in the chain: they hand over rows, and
// then ask for the panels of the result that they want.
#pragma once

#include <vector>

#include "executor/scratch.h"

namespace leanlstm {

struct Chain {
  std::vector<Factor> factors;

  bool empty() const { return factors.empty(); }
  Index inputs() const { return factors.front().inputs; }
  Index outputs() const { return factors.back().outputs; }
  bool is_dense_float32() const {
    return factors.size() == 1 && factors[0].precision == Precision::float32 && !factors[0].first_blocks;
  }
};

inline Index panel_count(const Kernels& kernels, Index outputs) {
  return (outputs + kPanelVectors * kernels.lanes - 1) >> __builtin_ctz(kPanelVectors * kernels.lanes);
}

// One thread's memory for applying chains, one at a time.
class ChainRunner {
 public:
  // Makes room for `rows` rows. Nothing else here allocates, but for `apply`.
  void reserve(const Chain& chain, Index rows);

  void start(const Kernels& kernels, const Chain& chain);
  // Adds rows that lie `stride` floats apart.
  void append(const float* rows, Index stride, Index count);
  // The same as start and append, but float rows are read where they lie, so they must not change before `finish`.
  void start_with(const Kernels& kernels, const Chain& chain, const float* rows, Index stride, Index count);
  // Says that the chain just started was also applied a step ago.
  void expect_warm() { warm_ = true; }
  // Applies all factors but the last.
  void advance();

  // Applies some panels of the last factor; see Product.
  void finish(Index first_panel, Index end_panel, bool backwards, const Addend& addend, float* out,
              Index out_stride) const {
    kernels_->multiply({factor_, operand_, rows_, first_panel, end_panel, backwards, addend, out, out_stride, warm_});
  }

  // All of that at once, for all panels. It makes its own room, unless the chain is one that needs none.
  void apply(const Kernels& kernels, const Chain& chain, const float* x, Index stride, Index rows, const float* bias,
             float* out, Index out_stride, bool backwards = false) {
    const Factor& first = chain.factors[0];
    if (rows == 1 && chain.is_dense_float32()) {
      const Index panels = panel_count(kernels, first.outputs);
      return kernels.row_product(first)({&first, {x, 0, nullptr}, 1, 0, panels, backwards, {bias}, out, 0});
    }
    reserve(chain, rows), start_with(kernels, chain, x, stride, rows), advance();
    finish(0, panel_count(kernels, chain.outputs()), backwards, {bias}, out, out_stride);
  }

  // Makes `finish` apply `other` to some of the rows. It reads the first of the last factor's inputs, as that does.
  void aim_instead(const Factor& other, Index first_row, Index rows) {
    operand_.data = static_cast<const char*>(operand_.data) + (first_row - first_row_) * operand_.stride;
    if (operand_.scales) operand_.scales += first_row - first_row_;
    factor_ = &other, first_row_ = first_row, rows_ = rows;
  }

  // As `finish`, with `other`, which reads its input as the last factor does.
  void finish_with(const Factor& other, Index first_panel, Index end_panel, float* out, Index out_stride) const {
    kernels_->multiply({&other, operand_, rows_, first_panel, end_panel, false, {}, out, out_stride, warm_});
  }

  // Adds to one row of `out` the product with `other`, which reads its input as the last factor does.
  void add_to_row(const Factor& other, Index row, Index first_panel, Index end_panel, Index next_panel,
                  float* out) const {
    const Operand one{static_cast<const char*>(operand_.data) + row * operand_.stride, 0, operand_.scales + row};
    kernels_->multiply({&other, one, 1, first_panel, end_panel, false, {out}, out, 0, warm_, next_panel});
  }

 private:
  void aim_at(const Factor& factor);
  void take(const float* rows, Index stride, Index count);

  const Kernels* kernels_ = nullptr;
  const Factor *factor_ = nullptr, *last_ = nullptr;
  Operand operand_{};
  Index rows_ = 0, first_row_ = 0;
  bool warm_ = false;
  Buffer<char> staged_;
  Buffer<float> scales_, spread_, between_[2];
};

}  // namespace leanlstm
