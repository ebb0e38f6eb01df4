// A 3 x 3 convolution in float32 with a quarter of the multiply-adds: 36 products for each 4 x 4 outputs.
#pragma once

#include <array>

#include "executor/affine.h"

namespace leanlstm {

class Winograd {
 public:
  // The time of one image, as a share of that of a plain convolution in float32. It is 1 where that is used.
  static double share(std::array<Index, 2> sizes, std::array<Index, 2> dilations, Index channels, Index outputs);
  // Null unless it gains. It is made once for each layer, and holds four times its weights.
  static std::shared_ptr<const Winograd> of(const Affine& affine, const Windows& windows);

  explicit Winograd(const Affine& affine);
  void run(const Windows& windows, const float* x, float* y, Workspace& workspace, const Epilogue& epilogue) const;

 private:
  void run_bands(const Windows& windows, const float* x, float* y, Index first, Index end, float* scratch,
                 const Epilogue& epilogue) const;

  const Kernels& kernels_;
  const float* const bias_;
  const Index threads_, channels_, outputs_, point_floats_;
  Buffer<float> weights_, zeros_;
};

}  // namespace leanlstm
