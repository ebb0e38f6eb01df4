#include "executor/winograd.h"

#include <algorithm>
#include <tuple>

#include "executor/workspace.h"

namespace leanlstm {
namespace {

constexpr Index kTaps = 3, kPoints = kPatch * kPatch;
constexpr Index kChunkPatches = 24;  // that share one pass over the weights, and whose points stay in L2
constexpr double kFilterPoints[kPatch][kTaps] = {{1 / 4., 0, 0},
                                                 {-1 / 6., -1 / 6., -1 / 6.},
                                                 {-1 / 6., 1 / 6., -1 / 6.},
                                                 {1 / 24., 1 / 12., 1 / 6.},
                                                 {1 / 24., -1 / 12., 1 / 6.},
                                                 {0, 0, 1}};

// From one point's rows to the next's. The further line keeps the 36 in different cache sets.
Index point_stride(Index width) { return kChunkPatches * row_stride(width) + kLine / 4; }

// Along one axis, a block of outputs has a patch for each phase of the dilation.
Index patch_count(Index outputs, Index dilation) { return ceil_div(outputs, kPatchOutputs * dilation) * dilation; }
Index first_output(Index patch, Index dilation) {
  return patch / dilation * dilation * kPatchOutputs + patch % dilation;
}

}  // namespace

double Winograd::share(std::array<Index, 2> sizes, std::array<Index, 2> dilations, Index channels, Index outputs) {
  constexpr double kTransform = 12, kFetch = 4;  // in multiply-adds: for a value at a point, and for a weight
  const double patches = double(patch_count(sizes[0], dilations[0])) * patch_count(sizes[1], dilations[1]);
  const double weights = double(channels) * outputs;
  const double own = kPoints * (patches * (weights + kTransform * (channels + outputs)) + kFetch * weights);
  return std::min(1.0, own / (kTaps * kTaps * weights * sizes[0] * sizes[1]));
}

std::shared_ptr<const Winograd> Winograd::of(const Affine& affine, const Windows& windows) {
  const Factor& factor = affine.map.factors[0];
  const auto fits = [](const Sweep& each) { return each.size == kTaps && each.step == 1; };
  if (!affine.is_dense_float32() || !affine.groups.empty() || !fits(windows.down) || !fits(windows.across) ||
      share({windows.down.count, windows.across.count}, {windows.down.dilation, windows.across.dilation},
            windows.channels, factor.outputs) == 1) {
    return nullptr;
  }
  auto made = std::atomic_load(&affine.winograd);
  if (!made) std::atomic_store(&affine.winograd, made = std::make_shared<const Winograd>(affine));
  return made;
}

// The weights of each point are packed as the layer's own are.
Winograd::Winograd(const Affine& affine)
    : kernels_(*affine.kernels),
      bias_(affine.bias),
      threads_(affine.threads),
      channels_(affine.inputs / (kTaps * kTaps)),
      outputs_(affine.map.outputs()),
      point_floats_(channels_ * round_up(outputs_, kernels_.lanes)) {
  weights_.reserve(kPoints * point_floats_);
  zeros_.reserve(channels_);
  const Index panel_floats = channels_ * kPanelVectors * kernels_.lanes;
  for (Index first = 0; first < point_floats_; first += panel_floats) {
    const Index count = std::min(panel_floats, point_floats_ - first);
    const float* panel = static_cast<const float*>(affine.map.factors[0].weights) + kTaps * kTaps * first;
    for (Index point = 0; point < kPoints; ++point) {
      const double *down = kFilterPoints[point / kPatch], *across = kFilterPoints[point % kPatch];
      for (Index at = 0; at < count; ++at) {
        double sum = 0;
        for (Index tap = 0; tap < kTaps * kTaps; ++tap) {
          sum += down[tap / kTaps] * across[tap % kTaps] * panel[tap * count + at];
        }
        weights_.data()[point * point_floats_ + first + at] = sum;
      }
    }
  }
}

void Winograd::run(const Windows& windows, const float* x, float* y, Workspace& workspace,
                   const Epilogue& epilogue) const {
  const Index floats = kPoints * (point_stride(channels_) + point_stride(outputs_)) + row_stride(outputs_);
  workspace.patches.reserve(std::min(threads_, kMaxThreads) * floats);
  const Index bands = windows.images * ceil_div(windows.down.count, kPatchOutputs * windows.down.dilation);
  share_out(threads_, bands, windows.count() * outputs_ * channels_ / 4, [&](Index first, Index end, Index member) {
    const KernelMode mode;
    run_bands(windows, x, y, first, end, workspace.patches.data() + member * floats, epilogue);
  });
}

// A band is a block of whole rows of outputs.
void Winograd::run_bands(const Windows& windows, const float* x, float* y, Index first, Index end, float* scratch,
                         const Epilogue& epilogue) const {
  const Sweep &down = windows.down, &across = windows.across;
  const Index high = patch_count(down.count, down.dilation), wide = patch_count(across.count, across.dilation);
  const Index in_stride = point_stride(channels_), out_stride = point_stride(outputs_), per_band = wide * down.dilation;
  float *in = scratch, *out = in + kPoints * in_stride, *unwanted = out + kPoints * out_stride;
  const auto corner_of = [&](Index patch) {
    return std::array{patch / wide / high, first_output(patch / wide % high, down.dilation),
                      first_output(patch % wide, across.dilation)};
  };
  const auto offset_of = [&](Index image, Index row, Index column) {
    return ((image * down.count + row) * across.count + column) * outputs_;
  };
  const auto band_start = [&](Index patch) { return std::apply(offset_of, corner_of(patch / per_band * per_band)); };
  for (Index patch = first * per_band; patch < end * per_band; patch += kChunkPatches) {
    const Index count = std::min(kChunkPatches, end * per_band - patch);
    for (Index at = 0; at < count; ++at) {
      const auto [image, top, left] = corner_of(patch + at);
      const float* pixels[kPoints];
      for (Index point = 0; point < kPoints; ++point) {
        const Index row = down.place(top, point / kPatch), column = across.place(left, point % kPatch);
        pixels[point] = down.has(row) && across.has(column)
                            ? x + image * windows.image_stride + row * down.stride + column * across.stride
                            : zeros_.data();
      }
      kernels_.patch_to_points(pixels, channels_, in + at * row_stride(channels_), in_stride);
    }
    for (Index point = 0; point < kPoints; ++point) {
      Factor factor{};
      factor.inputs = channels_, factor.outputs = outputs_, factor.weights = weights_.data() + point * point_floats_;
      const Operand operand{in + point * in_stride, row_stride(channels_) * Index(sizeof(float)), nullptr};
      kernels_.multiply({&factor,
                         operand,
                         count,
                         0,
                         panel_count(kernels_, outputs_),
                         false,
                         {},
                         out + point * out_stride,
                         row_stride(outputs_)});
    }
    for (Index at = 0; at < count; ++at) {
      const auto [image, top, left] = corner_of(patch + at);
      float* pixels[kPatchOutputs * kPatchOutputs];
      for (Index pixel = 0; pixel < kPatchOutputs * kPatchOutputs; ++pixel) {
        const Index row = top + pixel / kPatchOutputs * down.dilation,
                    column = left + pixel % kPatchOutputs * across.dilation;
        pixels[pixel] = row < down.count && column < across.count ? y + offset_of(image, row, column) : unwanted;
      }
      kernels_.points_to_patch(out + at * row_stride(outputs_), out_stride, bias_, outputs_, pixels);
    }
    epilogue(band_start(patch), band_start(patch + count));
  }
}

}  // namespace leanlstm
