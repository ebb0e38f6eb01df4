// The boundary between the drivers, which are compiled once, and the kernels, which are compiled once per instruction
// set. It holds plain data only: an inline function here could be linked into the portable path with AVX in it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace leanlstm {

using Index = std::ptrdiff_t;

enum class Precision { float32, float16, int8, int4 };

constexpr Index kGates = 4;
constexpr Index kPanelVectors = 4;  // a panel is four vectors of outputs: in a cell, the four gates of `lanes` units
constexpr Index kQuad = 4;          // int8 inputs that one 32-bit lane multiplies at a time
constexpr int kLevelOffset = 128;   // added to rounded activations, as x86 multiplies unsigned by signed bytes
constexpr Index kBlockOutputs = 16, kBlockInputs = 4;  // of a sparse factor, as in core/blocks.py
constexpr Index kOctet = 8, kGroup = 32;               // int4 inputs in a lane, and those that share a step
constexpr Index kTile = 16, kDetectorFields = 6;       // of dynamic precision, as in core/detector.py
constexpr Index kLine = 64;                            // bytes in a cache line; buffers and their rows start on one

// A packed matrix. Outputs are padded to whole vectors and cut into panels, the last of which may be narrower. A panel
// is [inputs][outputs] in floating point, [inputs / 4][outputs][4] in int8 and [inputs / 8][outputs][4] in int4.
//
// With `diagonals`, it is the last two factors of a CP decomposition. The matrix then has a quarter of the outputs, its
// panels are one vector wide, and each gives a whole panel of gates from the four rows that `spread_row` makes of one.
//
// With `first_blocks`, it is sparse: strips of 16 outputs, each a list of blocks laid out like a panel of four inputs.
// Its scales and starts go strip by strip.
struct Factor {
  Precision precision;
  Index inputs, outputs;
  const void* weights;
  const float* scales;                // per padded output; int8 only
  const std::int32_t* starts;         // likewise: what each sum starts from, so that kLevelOffset cancels
  const char* steps;                  // int4 only: panels of [inputs / 32][outputs][2], or null if all are 1
  const float* diagonals;             // null, or [4][inputs, padded to whole vectors]
  const std::uint32_t* first_blocks;  // null, or each strip's first block, and then their number
  const std::uint16_t* columns;       // each block's first input, over four
  bool gates;                         // of a sparse factor: strips come in fours, the gates of the same units
};

// Rows of activations as a factor reads them: floats, or bytes with a scale per row.
struct Operand {
  const void* data;
  Index stride;  // in bytes
  const float* scales;
};

// Where, in a row of bytes for a dense int4 factor, the starts of its groups lie.
static constexpr Index group_starts_at(Index inputs) { return (inputs + kGroup - 1) / kGroup * kGroup; }

// What a product is added to: rows `stride` floats apart, or else wherever `rows` says. A stride of 0 makes it a bias.
struct Addend {
  const float* data = nullptr;  // may be null, except for gates
  Index stride = 0;
  const float* const* rows = nullptr;
};

// out = addend + operand x factor, for a range of panels. `addend` and `out` point at output 0 and may be the same.
struct Product {
  const Factor* factor;
  Operand operand;
  Index rows, first_panel, end_panel;
  bool backwards;  // visit the panels last to first; the result is the same
  Addend addend;
  float* out;  // written in whole vectors
  Index out_stride;
  bool warm = false;  // the factor was read a step ago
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

enum class Curve {
  sigmoid,
  tanh,
  relu,
  affine,
  leakyrelu,
  thresholdedrelu,
  scaledtanh,
  hardsigmoid,
  elu,
  softsign,
  softplus
};

struct Activation {
  Curve curve;
  float alpha, beta;
};

// As core/variant.py's.
struct Variant {
  Activation gates, candidate, cell;
  float clip;              // infinite for none
  const float* peepholes;  // null, or [3][units, padded to whole vectors]
  bool coupled;
};

// The fields of core/detector.py's.
struct Detector {
  float margin, profile_steps, stable_steps, peak_steps;
  Index peaks, threshold;
};

// A detector's view of some tiles of one row. Its memory is [kDetectorFields][stride].
struct Watch {
  const Detector* detector;
  float* memory;
  Index stride, first_unit, end_unit;
};

// The `wanted` largest of a row's values. Of equal ones the first count as larger; a NaN is never chosen.
struct Selection {
  const float* row;
  Index count, wanted;
  // Each of these has room for one further vector.
  float* peaks;           // what `note_peaks` made of the row
  std::int32_t* vectors;  // working memory, one per peak
  float* values;          // working memory, one per value
  std::int32_t* chosen;   // likewise, and the result
};

// A float32 matrix whose rows are padded with zeros to whole vectors.
struct RowMajor {
  const float* values;
  Index inputs, stride;
};

// What the backward pass needs of one row and step, each `width` floats. With s = tanh(c), they are g i (1 - i),
// c_before f (1 - f), i (1 - g g), s o (1 - o), o (1 - s s) and f. The first four make way for the gates' gradients.
constexpr Index kBackwardFactors = 6;

// The same on a compact tape: bytes for five of them, two for f, and then five scales.
static constexpr Index compact_bytes(Index width) { return 7 * width + 5 * 4; }

// One row and step of training. Gates lie one after another, each padded to a `width` of whole vectors.
struct TrainingKernels {
  void (*activate)(const float* sums, Index width, float* gates);
  // Updates c and writes h and, unless they are null, the backward factors.
  void (*advance)(const float* gates, Index width, float* c, float* h, float* factors);
  void (*compress)(const float* factors, Index width, std::uint8_t* bytes);
  void (*expand)(const std::uint8_t* bytes, Index width, float* factors);
  // Takes `dc` back over the step.
  void (*retreat)(float* factors, Index width, const float* dh, float* dc);
  // As `multiply` in float32, with an operand that has a row for each input.
  void (*multiply_transposed)(const Product&);
};

struct Kernels {
  const char* name;
  Index lanes;
  // Rounds a row to int8 and, except on Arm, adds kLevelOffset. `levels` is written in whole vectors.
  void (*round_row)(const float* row, Index count, std::uint8_t* levels, float* scale);
  // Writes a row times each of four diagonals, in whole vectors.
  void (*spread_row)(const float* row, const float* diagonals, Index count, float* out, Index out_stride);
  void (*multiply)(const Product&);
  void (*step)(const CellStep&);
  void (*step_variant)(const CellStep&, const Variant&);
  // Writes what each group of an int4 product starts from, given the row's `levels`.
  void (*start_groups)(const std::uint8_t* levels, Index count, std::int32_t* starts);
  // Writes, for each tile from the first, whether it is read at 8 bits.
  void (*choose_tiles)(const Watch&, std::uint8_t* wide);
  void (*watch_cells)(const Watch&, const std::uint8_t* wide, const float* c);
  std::uint32_t (*hash_row)(const float* row, Index count);
  // Writes the largest of every `lanes` values, in whole vectors.
  void (*note_peaks)(const float* values, Index count, float* peaks);
  // Returns how many it chose.
  Index (*select_largest)(const Selection&);
  // Overwrites the `chosen` outputs of one row with matrix x + bias.
  void (*recompute)(const RowMajor& matrix, const float* bias, const float* x, const std::int32_t* chosen, Index count,
                    float* out);
  TrainingKernels training;
};

}  // namespace leanlstm
