// The boundary between the drivers, which are compiled once, and the kernels, which are compiled once per instruction
// set. It holds plain data only: an inline function here could be linked into the portable path with AVX in it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace leanlstm {

using Index = std::ptrdiff_t;

enum class Precision { float32, float16, int8 };

constexpr Index kPanelVectors = 4;  // a panel is four vectors of outputs: in a cell, the four gates of `lanes` units
constexpr Index kQuad = 4;          // int8 inputs that one 32-bit lane multiplies at a time
constexpr Index kLine = 64;         // bytes in a cache line; buffers and their rows start on one

// A packed matrix. Outputs are padded to whole vectors and cut into panels, the last of which may be narrower. A panel
// is [inputs][outputs] in floating point, and [inputs / 4][outputs][4] in int8, with `weight_offset` added.
struct Factor {
  Precision precision;
  Index inputs, outputs;
  const void* weights;
  const float* scales;  // per padded output; int8 only
};

// Rows of activations as a factor reads them: floats, or int8 with a scale and a sum per row.
struct Operand {
  const void* data;
  Index stride;  // in bytes
  const float* scales;
  const std::int32_t* sums;
};

// out = addend + operand x factor, for a range of panels. `addend` and `out` point at output 0 and may be the same.
struct Product {
  const Factor* factor;
  Operand operand;
  Index rows, first_panel, end_panel;
  bool backwards;       // visit the panels last to first; the result is the same
  const float* addend;  // may be null; a stride of 0 makes it a bias
  Index addend_stride;
  float* out;  // written in whole vectors
  Index out_stride;
};

// One step of a range of panels. Each holds i, f, g, o of `lanes` units; a last one of n units has its gates n apart.
struct CellStep {
  const float* gates;
  Index gates_stride;
  float* c;  // updated in place, in whole vectors
  float* h;  // likewise written
  Index state_stride;
  Index rows, hidden, first_panel, end_panel;
  const std::uint8_t* live;  // per row, or null; a row with 0 is skipped
};

struct Kernels {
  const char* name;
  Index lanes;
  int weight_offset;
  // Rounds a row to int8. `levels` is padded with zeros to whole vectors.
  void (*round_row)(const float* row, Index count, std::int8_t* levels, float* scale, std::int32_t* sum);
  void (*multiply)(const Product&);
  void (*step)(const CellStep&);
};

}  // namespace leanlstm
