// The forward and the backward pass of one cell in training.
//
// A step's sums are input x + recurrent u + bias, and give h. Without a feedback matrix, u is the h of the step
// before. With one it is feedback h: a projection, or the first factor of a recurrent map of low rank.
#pragma once

#include "training/matrix.h"

namespace leanlstm {

// What both passes are given. Sequences are packed: step t has the rows from starts[t] to starts[t + 1].
struct Lesson {
  const Kernels* kernels;
  const Kind* kind;
  Index inputs, hidden, fed;  // the widths of x, h and u
  Grid input, recurrent;      // a row for each of their sums and unit, the units padded with zeros to whole vectors
  Grid feedback;              // may be null
  bool reverse;
  Index steps, batch;
  const std::int64_t* starts;
  Grid x, h, u;  // without feedback, the last two are the same
  Grid first_u;
  // At most one of these tapes. The full one needs `marks`: c before each chunk, [chunks][batch][width].
  Grid gates;
  float* marks;
  std::uint8_t* compact;
  // Chosen by runtime/training.py:
  Index chunk_steps, threads;

  const TrainingKernels& cell() const { return kernels->cells[kind - kKinds].training; }
  Index gate_rows() const { return kind->gates * width(); }
  Index compact_row() const { return compact_bytes(cell().factors, width()); }
  Index width() const { return round_up(hidden, kernels->lanes); }
};

// A row for each of the batch, padded with zeros to whole vectors and updated in place: the state or its gradient.
struct Carried {
  Grid h, u, c;  // without feedback, the first two are the same
};

struct Gradients {
  Grid h, u;  // given, for each step; either may be null
  // Wanted, or null. All but x's are added to, and have rows of whole vectors.
  Grid x, input, recurrent, feedback;
  float* bias;
};

// The weights as one of the passes reads them.
struct Packs {
  Matrix input, recurrent, feedback;
  bool ready = false;
};

// Writes h, u and the tape. With `kept`, later calls for the same cell need not pack its weights again.
void forward(const Lesson& lesson, const float* bias, const Carried& state, Packs* kept = nullptr);
void backward(const Lesson& lesson, const Gradients& gradients, const Carried& carried, Packs* kept = nullptr);

}  // namespace leanlstm
