// A convolution in float32, from and to images that have a plane for each channel, as files do.
#pragma once

#include <vector>

#include "executor/affine.h"

namespace leanlstm {

class PlaneConvolution {
 public:
  // Whether it suits these windows of so many channels, and beats turning the image. No layer follows the last.
  static bool gains(const Windows& windows, Index lanes, Index groups, Index outputs, bool is_last);
  // Whether a group has so few outputs that an image with its channels last had better be given planes.
  static bool is_worth_turning(const Windows& windows, Index lanes, Index outputs);

  // `windows` has one group's channels, which lie `channel_stride` apart.
  PlaneConvolution(const Kernels& kernels, Index threads, const Windows& windows, Index channel_stride, Index groups,
                   Index outputs);

  void run(const Affine& affine, const float* x, float* y, Workspace& workspace, const Epilogue& epilogue) const;
  // Depthwise.
  void run(const Filter& filter, const float* x, float* y, Workspace& workspace, const Epilogue& epilogue) const;

 private:
  // The first of the pixels that a tap meets, as its row and column. A window with a stride has several such phases.
  using Phase = std::pair<Index, Index>;

  template <class Multiply>
  void run_chunks(const float* x, float* y, Workspace& workspace, const Epilogue& epilogue,
                  const Multiply& multiply) const;
  void stage(const float* plane, Phase phase, Index first, Index end, float* to) const;

  const Kernels& kernels_;
  const Windows windows_;
  const Index threads_, channel_stride_, groups_, outputs_;
  // Each phase of a plane is taken as one long row with its pads, in which a window's places are at fixed offsets.
  std::vector<Phase> phases_;
  Index planes_, pitch_, places_, reach_, chunk_, staged_stride_;
  std::vector<Index> offsets_;
};

}  // namespace leanlstm
