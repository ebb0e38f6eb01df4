// The boundary between the drivers, which are compiled once, and the kernels, which are compiled once per instruction
// set. It holds plain data only: an inline function here could be linked into the portable path with AVX in it.
#pragma once

#include <cstdint>

#include "cells/kinds.h"

namespace leanlstm {

enum class Precision { float32, float16, int8, int4, int16 };
enum class Form { dense, sparse, cp };

constexpr Index kPanelVectors = 4;  // a product is computed in panels of four vectors of outputs
constexpr Index kQuad = 4;          // int8 inputs that one 32-bit lane multiplies at a time
constexpr int kLevelOffset = 128;   // added to rounded activations, as x86 multiplies unsigned by signed bytes
constexpr Index kBlockOutputs = 16, kBlockInputs = 4;  // of a sparse factor, as in core/maps/blocks.py
constexpr Index kOctet = 8, kGroup = 32;               // int4 inputs in a lane, and those that share a step
constexpr Index kTile = 16, kDetectorFields = 6;       // of dynamic precision, as in core/maps/detector.py
constexpr Index kLine = 64;                            // bytes in a cache line; buffers and their rows start on one

// How a product kernel wants its weights. Outputs are cut into panels, the last of which may be narrower. A panel is
// [inputs / term_inputs][outputs][term_inputs], with zeros for padding.
struct Layout {
  Index units;      // of each gate that lie together; outputs are padded to a multiple of it
  bool pads_gates;  // or else the gates of the last few units lie as few apart
  Index panel_outputs;
  Index term_inputs;  // that one lane multiplies at a time; in int4, two quads share their bytes
  Index inputs_multiple;
};

// A packed matrix.
//
// With `diagonals`, it is the last two factors of a CP decomposition. The gates then share the matrix, and each applies
// it to its own of the rows that `spread_row` makes of one.
//
// With `first_blocks`, it is sparse: each panel is a strip of 16 outputs, whose inputs are those of the blocks it
// keeps.
struct Factor {
  Precision precision;
  Index inputs, outputs;
  const void* weights;
  const float* scales;                // per padded output; integers only
  const std::int32_t* starts;         // likewise: what each sum starts from, so that kLevelOffset cancels
  const char* steps;                  // int4 only: panels of [inputs / 32][outputs][2], or null if all are 1
  const float* diagonals;             // null, or [gates][inputs, padded to whole vectors]
  const std::uint32_t* first_blocks;  // null, or each strip's first block, and then their number
  const std::uint16_t* columns;       // each block's first input, over four
  Index gates;                        // that it puts out, or 0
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

// out = addend + operand x factor, for a range of panels that divides no unit's gates. `addend` and `out` point at
// output 0 and may be the same.
struct Product {
  const Factor* factor;
  Operand operand;
  Index rows, first_panel, end_panel;
  bool backwards;  // visit the panels last to first; the result is the same
  Addend addend;
  float* out;  // written in whole vectors
  Index out_stride;
  bool warm = false;      // the factor was read a step ago
  Index next_panel = -1;  // that the next product will begin with, if it is known
};

using Multiply = void (*)(const Product&);

// One step of a range of groups. A group is the gates of `lanes` units; a last one of n units has its gates n apart.
struct CellStep {
  const float* gates;
  Index gates_stride;
  float* c;  // updated in place, in whole vectors; working memory for a kind without one
  float* h;  // likewise written
  Index state_stride;
  Index rows, hidden, first_group, end_group;
  const std::uint8_t* live;  // per row, or null; a row with 0 is skipped
  const float* old_h;
  Addend input_sums;  // for a kind that keeps its sums apart, whose `gates` are the recurrent ones
  bool later;         // the stage of a kind's later gates; the one before it writes as `h` what their product reads
};

constexpr Index kNarrowUnits = 128, kRowsInTurn = 2;

// Many steps of one row, in a plain cell of at most kNarrowUnits whose recurrent map is one dense factor, not of int4.
struct RowSteps {
  const Factor* recurrent;
  const float* recurrent_bias;
  Index steps, hidden;
  bool reverse;
  Addend input_sums;  // a row for each step
  float *h, *c;       // updated in place; a kind without a c needs none
  float* y;           // takes just the `hidden` values of each step
  Index y_stride;
  Multiply multiply;  // what `row_product` gave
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
  Activation activations[3];
  float clip;              // infinite for none
  const float* peepholes;  // null, or [3][units, padded to whole vectors]
  bool coupled;
};

// The fields of core/maps/detector.py's.
struct Detector {
  float margin, profile_steps, stable_steps, peak_steps;
  Index peaks, threshold, gate;  // the last two are -1 for none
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

constexpr Index kMostBands = 16;

// Interleaves the outputs of an output layer's bands, for some rows and a range of whole vectors.
struct Merge {
  const std::uint8_t* sources;  // per output: 16 times its band, plus how many before it in its vector are of that band
  const std::int32_t* starts;   // [vectors + 1][bands]: how many outputs of that band lie before that vector
  Index bands, rows, first, end;
  const float* values;  // [rows][stride]; a band's outputs begin at its offset, which may be negative
  const Index* offsets;
  Index stride;
  float* out;  // takes nothing from `end` on
  Index out_stride;
};

// A float32 matrix whose rows are padded with zeros to whole vectors.
struct RowMajor {
  const float* values;
  Index inputs, stride;
};

// The bytes of a compact tape for one row and step: one for each factor but the last, two for that, and the scales.
static constexpr Index compact_bytes(Index factors, Index width) { return (factors + 1) * width + (factors - 1) * 4; }

// One row and step of training. It has four sums, each padded to a `width` of whole vectors. The input's product adds
// to the first of them, one for each gate, and the recurrent product to the last.
constexpr Index kSums = 4;

struct TrainingKernels {
  // What the backward pass needs, each `width` floats. The first four make way for the gradients of the sums, and the
  // last is the share of the state that is kept.
  Index factors;
  void (*activate)(const float* sums, Index width, float* gates);
  // Updates c and writes h and, unless they are null, the factors. A kind without a c keeps a copy of h there.
  void (*advance)(const float* gates, Index width, float* c, float* h, float* factors);
  // Takes `dc` back over the step.
  void (*retreat)(float* factors, Index width, const float* dh, float* dc);
};

// Those of one input, from sigmoid on, ignore the second.
enum class Elementwise {
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  leaky_relu,
  sigmoid,
  tanh,
  exp,
  sqrt,
  log,
  erf,
  elu
};

// Values that lie `step` apart, in rows that lie `row_step` apart. A step of 0 repeats one.
struct Strided {
  const float* data;
  Index step, row_step = 0;
};

// One place of a window, for the first pixel of a run. `number` counts the window's places.
struct Tap {
  const float* x;
  Index number;
};

// Neighbouring pixels, for which the same `count` places of the window lie inside the image.
struct WindowRun {
  const Tap* taps;
  Index count, pixels, step, channels;
  float* out;
  Index out_stride;
};

constexpr Index kPatch = 6, kPatchOutputs = 4;  // the sides of what Winograd's method reads and gives at a time

enum class Pooling { weighted, sum, largest };

// For each place of a window, a weight for each channel. The bias may be null.
struct Filter {
  const float *weights, *bias;
  Index stride;
};

constexpr Index kPlaneVectors = 6;  // a PlaneProduct reads and writes its pixels in multiples of so many

// Each output's row of pixels is a sum of the rows at `offsets`. The filter has a weight for each term and output.
struct PlaneProduct {
  const float* x;
  const Index* offsets;
  Index terms;
  Filter filter;
  Index outputs, pixels;
  float* out;
  Index out_stride;
};

struct UpdateKernels {
  void (*step)(const CellStep&);
  // Of up to kRowsInTurn cells, alike in their steps and units. Null for a kind with later gates.
  void (*run_rows)(const RowSteps*, Index count);
};

struct CellKernels {
  UpdateKernels exact, fast;  // by their activations
  void (*step_variant)(const CellStep&, const Variant&);
  TrainingKernels training;  // all null for a kind that trains in PyTorch's operators
};

struct Kernels {
  const char* name;
  Index lanes;
  // Whether it holds float16 as float32, and int8 and int4 as 16 bits, since widening them in every product would be
  // slower than float32. The latter are then of int8: each vector of quads is one of their even inputs and one of odd.
  bool widens_halves, widens_bytes;
  // Rounds `count` rows to int8 and, except on Arm, adds kLevelOffset. `levels` is written in whole vectors.
  void (*round_rows)(const RowMajor& rows, Index count, std::uint8_t* levels, Index levels_stride, float* scales);
  // The same for an int16 factor: two bytes a level, and no offset.
  void (*round_rows_finely)(const RowMajor& rows, Index count, std::uint8_t* levels, Index levels_stride,
                            float* scales);
  // Writes a row times each of a factor's diagonals, in whole vectors.
  void (*spread_row)(const float* row, const Factor& factor, float* out, Index out_stride);
  Layout (*layout)(Precision, Form);
  Multiply multiply;
  // The quickest way to all panels of a dense factor, not of int4, for one row.
  Multiply (*row_product)(const Factor&);
  CellKernels cells[kKindCount];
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
  void (*merge)(const Merge&);
  // To and from a compact tape.
  void (*compress)(const float* factors, Index count, Index width, std::uint8_t* bytes);
  void (*expand)(const std::uint8_t* bytes, Index count, Index width, float* factors);
  // As `multiply` in float32, with an operand that has a row for each input.
  void (*multiply_transposed)(const Product&);
  // The operators of a graph. These need no padding, and `out` may be an input of `elementwise`.
  void (*elementwise)(Elementwise, const Strided& a, const Strided& b, Index rows, Index count, float* out);
  float (*sum)(const float* row, Index count);
  float (*largest)(const float* row, Index count);
  // x times each of `outputs` rows; and the `rows` of a times b, whose own rows are `outputs` wide.
  void (*dot_rows)(const float* x, const RowMajor& matrix, Index outputs, float* out);
  void (*multiply_plain)(const RowMajor& a, Index rows, const RowMajor& b, Index outputs, float* out);
  // The sum or the maximum of the rows, in turn.
  void (*pool_rows)(Elementwise, const RowMajor& matrix, Index outputs, float* out);
  void (*pool_windows)(Pooling, const WindowRun&, const Filter&);
  // Makes a row of each pixel's `taps`, with zeros for those outside the image. It may write one vector beyond that.
  void (*copy_windows)(const WindowRun&, Index taps);
  // Winograd's transforms of one patch, whose points lie `stride` apart and are padded to whole vectors.
  void (*patch_to_points)(const float* const* pixels, Index channels, float* points, Index stride);
  void (*points_to_patch)(const float* points, Index stride, const float* bias, Index channels, float* const* pixels);
  void (*multiply_planes)(const PlaneProduct&);
};

// Those of an instruction set that adds only integer products to another, whose other kernels it shares.
struct IntegerKernels {
  const char* name;
  Multiply multiply;
  Multiply (*row_product)(const Factor&);
  void (*start_groups)(const std::uint8_t* levels, Index count, std::int32_t* starts);
};

}  // namespace leanlstm
