#include "executor/planes.h"

#include <algorithm>

#include "executor/short_copies.h"
#include "executor/workspace.h"

namespace leanlstm {
namespace {

constexpr Index kLeastPixels = 64, kLeastRowWork = 16, kFewOutputs = 8, kChunkFloats = 1 << 14, kMostChunk = 2048;
constexpr Index kMostStep = 4;
// In multiply-adds of whole vectors: what turning one value costs, and the work for each beyond which rows win anyway.
constexpr Index kTurn = 3, kHeavy = 16;

Index reach_of(const Sweep& sweep) { return (sweep.size - 1) * sweep.dilation / sweep.step; }

// Where windows have no width and rows follow each other, a plane is one long row.
Windows with_rows_joined(Windows windows) {
  const Sweep down = windows.down, across = windows.across;
  const Index width = across.length;
  if (across.size > 1 || across.before || across.count != width || down.stride != width) return windows;
  if (down.step > 1 || across.step > 1) return windows;
  windows.across = {down.length * width, 1, down.size, 1, down.dilation * width, down.before * width,
                    down.count * width};
  windows.down = {};
  return windows;
}

}  // namespace

// A layer that widens is left to turn the image for later ones, while that is still small.
bool PlaneConvolution::gains(const Windows& windows, Index lanes, Index groups, Index outputs, bool is_last) {
  const Sweep &down = windows.down, &across = windows.across;
  const Index pixels = down.count * across.count, turned = windows.channels + is_last * outputs;
  const bool fills_panels = groups == 1 && outputs >= kPanelVectors * lanes;
  if (fills_panels && windows.taps() * windows.channels * outputs >= kHeavy * lanes * turned) return false;
  return across.stride == 1 && std::max(across.step, down.step) <= kMostStep && pixels >= kLeastPixels &&
         4 * reach_of(across) <= across.count && reach_of(down) <= down.count &&
         with_rows_joined(windows).across.count * (outputs / groups) >= kLeastRowWork &&
         (is_last || outputs <= groups * windows.channels || outputs < groups * kFewOutputs);
}

// As rows, each tap of a value takes about two of those multiply-adds, however few of the lanes have an output.
bool PlaneConvolution::is_worth_turning(const Windows& windows, Index lanes, Index outputs) {
  return 2 * outputs <= lanes &&
         windows.taps() * (2 * lanes - outputs) > kTurn * lanes * windows.down.step * windows.across.step;
}

PlaneConvolution::PlaneConvolution(const Kernels& kernels, Index threads, const Windows& windows, Index channel_stride,
                                   Index groups, Index outputs)
    : kernels_(kernels),
      windows_(with_rows_joined(windows)),
      threads_(threads),
      channel_stride_(channel_stride),
      groups_(groups),
      outputs_(outputs / groups) {
  const Sweep &down = windows_.down, &across = windows_.across;
  pitch_ = across.count + reach_of(across);
  places_ = down.count * pitch_ - reach_of(across);
  reach_ = reach_of(down) * pitch_ + reach_of(across);
  std::vector<std::pair<Index, Index>> taps;  // the phase of each, and its place there
  for (Index tap = 0; tap < windows.taps(); ++tap) {
    const Index high = tap / across.size * down.dilation, wide = tap % across.size * across.dilation;
    const Phase phase{high % down.step - down.before, wide % across.step - across.before};
    const Index found = std::find(phases_.begin(), phases_.end(), phase) - phases_.begin();
    if (found == Index(phases_.size())) phases_.push_back(phase);
    taps.emplace_back(found, high / down.step * pitch_ + wide / across.step);
  }
  planes_ = windows.channels * phases_.size();
  const Index wanted = std::max(2 * reach_, std::clamp(kChunkFloats / planes_, 4 * kLeastPixels, kMostChunk));
  chunk_ = round_up(ceil_div(places_, ceil_div(places_, wanted)), kPlaneVectors * kernels.lanes);
  staged_stride_ = row_stride(chunk_ + reach_);
  for (const auto& [phase, place] : taps) {
    for (Index plane = phase; plane < planes_; plane += phases_.size())
      offsets_.push_back(plane * staged_stride_ + place);
  }
}

void PlaneConvolution::stage(const float* plane, Phase phase, Index first, Index end, float* to) const {
  const Sweep &down = windows_.down, &across = windows_.across;
  const auto [top, left] = phase;
  const auto columns_before = [&, left = left](Index edge) {
    return ceil_div(std::max<Index>(edge - left, 0), across.step);
  };
  const Index inside = columns_before(0), outside = columns_before(across.length);
  if (inside || outside < pitch_ || top < 0 || !down.has(top + (end - 1) / pitch_ * down.step))
    std::fill_n(to, end - first, 0.0f);
  for (Index row = first / pitch_, start = row * pitch_; start < end; ++row, start += pitch_) {
    const Index from = std::max(start + inside, first), until = std::min(start + std::min(outside, pitch_), end);
    if (const Index y = top + row * down.step; down.has(y) && from < until) {
      copy_every(across.step, plane + y * down.stride + left + (from - start) * across.step, until - from,
                 to + from - first);
    }
  }
}

// multiply(group, product) is given all but the weights.
template <class Multiply>
void PlaneConvolution::run_chunks(const float* x, float* y, Workspace& workspace, const Epilogue& epilogue,
                                  const Multiply& multiply) const {
  const Index width = windows_.across.count, pixels = windows_.down.count * width, chunks = ceil_div(places_, chunk_);
  const Index floats = planes_ * staged_stride_ + outputs_ * row_stride(chunk_), terms = offsets_.size();
  workspace.patches.reserve(std::min(threads_, kMaxThreads) * floats);
  const Index work = windows_.count() * groups_ * (windows_.channels + outputs_ * ceil_div(terms, kFewOutputs));
  share_out(threads_, windows_.images * groups_ * chunks, work, [&](Index job, Index end_job, Index member) {
    const KernelMode mode;
    float *staged = workspace.patches.data() + member * floats, *sums = staged + planes_ * staged_stride_;
    for (; job < end_job; ++job) {
      const Index image = job / chunks / groups_, group = job / chunks % groups_;
      const Index first = job % chunks * chunk_, end = std::min(places_, first + chunk_);
      const float* plane = x + image * windows_.image_stride + group * windows_.channels * channel_stride_;
      for (float* to = staged; to < sums; plane += channel_stride_) {
        for (const Phase& phase : phases_) stage(plane, phase, first, end + reach_, to), to += staged_stride_;
      }
      multiply(group,
               PlaneProduct{staged, offsets_.data(), terms, {}, outputs_, end - first, sums, row_stride(chunk_)});
      const Index top = first / pitch_, before = top * width + std::min(first % pitch_, width);
      for (Index output = 0; output < outputs_; ++output) {
        const Index start = ((image * groups_ + group) * outputs_ + output) * pixels + before;
        float* to = y + start;
        for (Index row = top * pitch_; row < end; row += pitch_) {
          const Index from = std::max(first, row), count = std::max<Index>(std::min(end, row + width) - from, 0);
          to = copy_every(1, sums + output * row_stride(chunk_) + from - first, count, to);
        }
        epilogue(start, to - y);
      }
    }
  });
}

void PlaneConvolution::run(const Affine& affine, const float* x, float* y, Workspace& workspace,
                           const Epilogue& epilogue) const {
  const Index panel = kPanelVectors * kernels_.lanes;
  run_chunks(x, y, workspace, epilogue, [&](Index group, PlaneProduct product) {
    const auto [factor, bias] = affine.groups.empty() ? Band{affine.map.factors[0], affine.bias} : affine.groups[group];
    float* const out = product.out;
    for (Index first = 0; first < outputs_; first += panel) {
      product.outputs = std::min(panel, outputs_ - first), product.out = out + first * product.out_stride;
      product.filter = {static_cast<const float*>(factor.weights) + first * factor.inputs,
                        bias ? bias + first : nullptr, round_up(product.outputs, kernels_.lanes)};
      kernels_.multiply_planes(product);
    }
  });
}

void PlaneConvolution::run(const Filter& filter, const float* x, float* y, Workspace& workspace,
                           const Epilogue& epilogue) const {
  run_chunks(x, y, workspace, epilogue, [&](Index group, PlaneProduct product) {
    product.filter = {filter.weights + group, filter.bias ? filter.bias + group : nullptr, filter.stride};
    kernels_.multiply_planes(product);
  });
}

}  // namespace leanlstm
