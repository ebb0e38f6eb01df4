#include "chain.h"

namespace leanlstm {
namespace {

bool is_integer(const Factor& factor) { return factor.precision == Precision::int8; }

Index staged_stride(const Factor& factor) {
  return 4 * row_stride(is_integer(factor) ? ceil_div(factor.inputs, kQuad) : factor.inputs);
}

}  // namespace

void ChainRunner::reserve(const Chain& chain, Index rows) {
  scales_.reserve(rows);
  sums_.reserve(rows);
  for (const Factor& factor : chain.factors) {
    staged_.reserve(rows * staged_stride(factor));
    if (&factor == &chain.factors.back()) break;
    for (Buffer<float>& buffer : between_) buffer.reserve(rows * row_stride(factor.outputs));
  }
}

void ChainRunner::aim_at(const Factor& factor) {
  factor_ = &factor;
  operand_ = {staged_.data(), staged_stride(factor), scales_.data(), sums_.data()};
  rows_ = 0;
}

void ChainRunner::start(const Kernels& kernels, const Chain& chain) {
  kernels_ = &kernels;
  last_ = &chain.factors.back();
  aim_at(chain.factors.front());
}

void ChainRunner::append(const float* rows, Index stride, Index count) {
  for (Index row = 0; row < count; ++row, ++rows_) {
    char* to = staged_.data() + rows_ * operand_.stride;
    if (is_integer(*factor_)) {
      kernels_->round_row(rows + row * stride, factor_->inputs, reinterpret_cast<std::int8_t*>(to),
                          scales_.data() + rows_, sums_.data() + rows_);
    } else {
      std::memcpy(to, rows + row * stride, factor_->inputs * sizeof(float));
    }
  }
}

void ChainRunner::take(const float* rows, Index stride, Index count) {
  if (is_integer(*factor_)) return append(rows, stride, count);
  operand_ = {rows, stride * Index(sizeof(float)), nullptr, nullptr};
  rows_ = count;
}

void ChainRunner::start_with(const Kernels& kernels, const Chain& chain, const float* rows, Index stride, Index count) {
  start(kernels, chain);
  take(rows, stride, count);
}

void ChainRunner::advance() {
  for (int side = 0; factor_ != last_; side ^= 1) {
    float* out = between_[side].data();
    const Index stride = row_stride(factor_->outputs), count = rows_;
    finish(0, panel_count(*kernels_, factor_->outputs), false, nullptr, 0, out, stride);
    aim_at(factor_[1]);
    take(out, stride, count);
  }
}

}  // namespace leanlstm
