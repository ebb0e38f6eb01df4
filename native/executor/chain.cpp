#include "executor/chain.h"

namespace leanlstm {
namespace {

bool is_integer(const Factor& factor) {
  return factor.precision != Precision::float32 && factor.precision != Precision::float16;
}
bool has_groups(const Factor& factor) { return factor.precision == Precision::int4 && !factor.first_blocks; }

Index staged_stride(const Factor& factor) {
  if (has_groups(factor)) return 4 * row_stride(group_starts_at(factor.inputs) / 4 + ceil_div(factor.inputs, kGroup));
  if (factor.precision == Precision::int16) return 4 * row_stride(ceil_div(factor.inputs, 2));
  return 4 * row_stride(is_integer(factor) ? ceil_div(factor.inputs, kQuad) : factor.inputs);
}

}  // namespace

void ChainRunner::reserve(const Chain& chain, Index rows) {
  for (const Factor& factor : chain.factors) {
    const Index staged_rows = factor.diagonals ? factor.gates * rows : rows;
    staged_.reserve(staged_rows * staged_stride(factor));
    scales_.reserve(staged_rows);
    if (factor.diagonals) spread_.reserve(factor.gates * row_stride(factor.inputs));
    if (&factor == &chain.factors.back()) break;
    for (Buffer<float>& buffer : between_) buffer.reserve(rows * row_stride(factor.outputs));
  }
}

void ChainRunner::aim_at(const Factor& factor) {
  factor_ = &factor;
  operand_ = {staged_.data(), staged_stride(factor), scales_.data()};
  rows_ = first_row_ = 0;
}

void ChainRunner::start(const Kernels& kernels, const Chain& chain) {
  kernels_ = &kernels;
  warm_ = false;
  last_ = &chain.factors.back();
  aim_at(chain.factors.front());
}

void ChainRunner::append(const float* rows, Index stride, Index count) {
  const Factor& factor = *factor_;
  const auto staged = [&](Index index) { return staged_.data() + index * operand_.stride; };
  const auto round = [&](const float* first, Index apart, Index index, Index some) {
    auto* levels = reinterpret_cast<std::uint8_t*>(staged(index));
    const auto kernel = factor.precision == Precision::int16 ? kernels_->round_rows_finely : kernels_->round_rows;
    kernel({first, factor.inputs, apart}, some, levels, operand_.stride, scales_.data() + index);
    for (; has_groups(factor) && some > 0; --some, levels += operand_.stride) {
      kernels_->start_groups(levels, factor.inputs,
                             reinterpret_cast<std::int32_t*>(levels + group_starts_at(factor.inputs)));
    }
  };
  if (is_integer(factor) && !factor.diagonals) {
    round(rows, stride, rows_, count);
    rows_ += count;
    return;
  }
  for (; count > 0; --count, rows += stride, ++rows_) {
    if (factor.diagonals) {
      const Index apart = row_stride(factor.inputs);
      float* spread = is_integer(factor) ? spread_.data() : reinterpret_cast<float*>(staged(factor.gates * rows_));
      kernels_->spread_row(rows, factor, spread, apart);
      if (is_integer(factor)) round(spread, apart, factor.gates * rows_, factor.gates);
    } else {
      std::memcpy(staged(rows_), rows, factor.inputs * sizeof(float));
      // A sparse factor reads whole blocks, and its zeros would not cancel a stale NaN.
      std::memset(staged(rows_) + factor.inputs * sizeof(float), 0,
                  (-factor.inputs & (kBlockInputs - 1)) * sizeof(float));
    }
  }
}

void ChainRunner::take(const float* rows, Index stride, Index count) {
  const bool reads_beyond = factor_->first_blocks && factor_->inputs % kBlockInputs;
  if (is_integer(*factor_) || factor_->diagonals || reads_beyond) return append(rows, stride, count);
  operand_ = {rows, stride * Index(sizeof(float)), nullptr};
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
    finish(0, panel_count(*kernels_, factor_->outputs), false, {}, out, stride);
    aim_at(factor_[1]);
    take(out, stride, count);
  }
}

}  // namespace leanlstm
