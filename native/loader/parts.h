// The parts of a model as a file stores them, checked. They refer to arrays that they do not own.
// docs/file-format.md defines each field.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <variant>

#include "executor/scratch.h"
#include "loader/array.h"

namespace leanlstm::stored {

// Where a matrix's weights lie among its stored values.
struct Shape {
  Precision precision;
  Form form;
  Index rows, inputs;
  Index gates = 0;                     // that share the matrix in CP, or that a sparse one's rows are; else 0
  const std::uint8_t* kept = nullptr;  // of a sparse one: a bit for each block

  Index outputs() const { return form == Form::cp ? gates * rows : rows; }
  // Of a dense one, in weights.
  Index row_stride() const { return precision == Precision::int4 ? round_up(inputs, 2) : inputs; }
  Index groups() const { return ceil_div(inputs, kGroup); }

  // A sparse one has strips of blocks, which start afresh at each section.
  Index section_rows() const { return rows / std::max<Index>(gates, 1); }
  Index section_strips() const { return ceil_div(section_rows(), kBlockOutputs); }
  Index strips() const { return std::max<Index>(gates, 1) * section_strips(); }
  Index columns() const { return ceil_div(inputs, kBlockInputs); }
  bool keeps(Index strip, Index column) const {
    const Index bit = strip * columns() + column;
    return kept[bit / 8] >> (7 - bit % 8) & 1;
  }

  // Calls visit(row, input, index among the stored values). The row is -1 in the padding of a block.
  template <class Visit>
  void each_weight(const Visit& visit) const {
    for (Index row = 0; form != Form::sparse && row < rows; ++row) {
      for (Index input = 0, first = row * row_stride(); input < inputs; ++input) visit(row, input, first + input);
    }
    for (Index strip = 0, index = 0; form == Form::sparse && strip < strips(); ++strip) {
      const Index section = strip / section_strips(), first = strip % section_strips() * kBlockOutputs;
      for (Index column = 0; column < columns(); ++column) {
        if (!keeps(strip, column)) continue;
        for (Index at = 0; at < kBlockOutputs * kBlockInputs; ++at) {
          const Index unit = first + at / kBlockInputs, input = column * kBlockInputs + at % kBlockInputs;
          visit(unit < section_rows() && input < inputs ? section * section_rows() + unit : -1, input, index++);
        }
      }
    }
  }
};

// The level, from -8 to 7, of that weight of int4.
inline int level_at(const char* nibbles, Index index) { return (nibbles[index / 2] >> index % 2 * 4 & 15) - 8; }

// A factor. The diagonals of a CP decomposition belong to the matrix that follows them.
struct Matrix : Shape {
  const Array *values = nullptr, *scales = nullptr, *steps = nullptr, *bits = nullptr, *diagonals = nullptr;
  std::optional<Detector> detector;        // if it is dynamic
  std::shared_ptr<const Matrix> residual;  // its second plane, unless that is the lower half of its values

  Index bytes() const {
    return values->bytes + (scales ? scales->bytes : 0) + (steps ? steps->bytes : 0) +
           (residual ? residual->bytes() : 0);
  }
};

struct Map {
  std::vector<Matrix> factors;

  bool empty() const { return factors.empty(); }
  Index inputs() const { return factors.front().inputs; }
  Index outputs() const { return factors.back().outputs(); }
  Index bytes() const {
    Index total = 0;
    for (const Matrix& factor : factors) total += factor.bytes();
    return total;
  }
};

struct Units {
  const Array* places = nullptr;  // null unless narrowed
  Index width = 0;

  Index count() const { return places->shape[0]; }
};

struct Cell {
  const Kind* kind;
  Map input, recurrent, gate, projection;  // the last two may be empty
  const Array *bias, *recurrent_bias, *gate_bias, *table, *peepholes;
  Units units;
  std::optional<Variant> variant;
  bool reverse, fast_activations;

  Index hidden() const { return (gate.empty() ? recurrent : gate).outputs() / kind->gates; }
  Index outputs() const { return projection.empty() ? hidden() : projection.outputs(); }
  Index width() const { return units.places ? units.width : hidden(); }
  Index h_width() const { return projection.empty() ? width() : outputs(); }
  Index bytes() const { return input.bytes() + recurrent.bytes() + gate.bytes() + projection.bytes(); }
};

struct Network {
  std::vector<std::vector<Cell>> layers;
  bool repeats_output, processing_order;
  Index spare_layers;
};

struct Band {
  Matrix matrix;
  const Array* outputs;  // null for the first
};

struct Affine {
  Map map, preview;  // the second may be empty
  // With these, the last of `map` is the first band's matrix but for its inputs, which are those of the widest.
  std::vector<Band> bands;
  Index exact;
  const Array* bias;
  Units units;
  Index groups = 1;
};

using Part = std::variant<Network, Affine>;

// Each refuses what breaks a rule of the format, given that what it holds has passed.
void check_values(const Array& array, const char* what, std::initializer_list<const char*> dtypes, Index dimensions);
void check(const Matrix& matrix);
void check(const Map& map);
void check(const Units& units);
void check(const Cell& cell);
void check(const Network& network);
void check(const Affine& affine);

}  // namespace leanlstm::stored
