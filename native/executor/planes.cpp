#include "executor/planes.h"

#include <algorithm>

#include "executor/workspace.h"

namespace leanlstm {
namespace {

constexpr Index kLeastPixels = 64, kLeastRowWork = 40, kFewOutputs = 8, kChunkFloats = 1 << 14, kMostChunk = 2048;

Index reach_of(const Sweep& sweep) { return (sweep.size - 1) * sweep.dilation; }

// Where windows have no width and rows follow each other, a plane is one long row.
Windows with_rows_joined(Windows windows) {
  const Sweep down = windows.down, across = windows.across;
  const Index width = across.length;
  if (across.size > 1 || across.before || across.count != width || down.stride != width) return windows;
  windows.across = {down.length * width, 1, down.size, 1, down.dilation * width, down.before * width,
                    down.count * width};
  windows.down = {};
  return windows;
}

}  // namespace

// A layer that widens is left to turn the image for later ones, while that is still small.
bool PlaneConvolution::gains(const Windows& windows, Index groups, Index outputs, bool is_last) {
  const Sweep &down = windows.down, &across = windows.across;
  const Index pixels = down.count * across.count;
  return across.stride == 1 && across.step == 1 && down.step == 1 && pixels >= kLeastPixels &&
         4 * reach_of(across) <= across.count && reach_of(down) <= down.count &&
         with_rows_joined(windows).across.count * (outputs / groups) >= kLeastRowWork &&
         (is_last || outputs <= groups * windows.channels || outputs < groups * kFewOutputs);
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
  const Index wanted = std::max(2 * reach_, std::clamp(kChunkFloats / windows.channels, 4 * kLeastPixels, kMostChunk));
  chunk_ = round_up(ceil_div(places_, ceil_div(places_, wanted)), kPlaneVectors * kernels.lanes);
  staged_stride_ = row_stride(chunk_ + reach_);
  for (Index tap = 0; tap < windows.taps(); ++tap) {
    const Index place = tap / across.size * down.dilation * pitch_ + tap % across.size * across.dilation;
    for (Index channel = 0; channel < windows.channels; ++channel) offsets_.push_back(channel * staged_stride_ + place);
  }
}

void PlaneConvolution::stage(const float* plane, Index first, Index end, float* to) const {
  const Sweep &down = windows_.down, &across = windows_.across;
  for (Index row = first / pitch_; first < end; ++row) {
    const Index last = std::min(end, (row + 1) * pitch_), start = row * pitch_ + across.before;
    const Index from = down.has(row - down.before) ? std::clamp(start, first, last) : last;
    const Index until = std::clamp(start + across.length, from, last);
    to = std::fill_n(to, from - first, 0.0f);
    if (from < until) to = std::copy_n(plane + (row - down.before) * down.stride + from - start, until - from, to);
    to = std::fill_n(to, last - until, 0.0f);
    first = last;
  }
}

// multiply(group, product) is given all but the weights.
template <class Multiply>
void PlaneConvolution::run_chunks(const float* x, float* y, Workspace& workspace, const Epilogue& epilogue,
                                  const Multiply& multiply) const {
  const Index width = windows_.across.count, pixels = windows_.down.count * width, chunks = ceil_div(places_, chunk_);
  const Index floats = windows_.channels * staged_stride_ + outputs_ * row_stride(chunk_), terms = offsets_.size();
  workspace.patches.reserve(std::min(threads_, kMaxThreads) * floats);
  const Index work = windows_.count() * groups_ * (windows_.channels + outputs_ * ceil_div(terms, kFewOutputs));
  share_out(threads_, windows_.images * groups_ * chunks, work, [&](Index job, Index end_job, Index member) {
    const KernelMode mode;
    float *staged = workspace.patches.data() + member * floats, *sums = staged + windows_.channels * staged_stride_;
    for (; job < end_job; ++job) {
      const Index image = job / chunks / groups_, group = job / chunks % groups_;
      const Index first = job % chunks * chunk_, end = std::min(places_, first + chunk_);
      for (Index channel = 0; channel < windows_.channels; ++channel) {
        stage(x + image * windows_.image_stride + (group * windows_.channels + channel) * channel_stride_, first,
              end + reach_, staged + channel * staged_stride_);
      }
      multiply(group,
               PlaneProduct{staged, offsets_.data(), terms, {}, outputs_, end - first, sums, row_stride(chunk_)});
      const Index top = first / pitch_, before = top * width + std::min(first % pitch_, width);
      for (Index output = 0; output < outputs_; ++output) {
        const Index start = ((image * groups_ + group) * outputs_ + output) * pixels + before;
        float* to = y + start;
        for (Index row = top * pitch_; row < end; row += pitch_) {
          const Index from = std::max(first, row), count = std::max<Index>(std::min(end, row + width) - from, 0);
          to = std::copy_n(sums + output * row_stride(chunk_) + from - first, count, to);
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
