// Both passes of a stack of cells that keeps only its states, every few steps, and runs each such span again.
#pragma once

#include <vector>

#include "training/pass.h"

namespace leanlstm {

// A cell that reads the u of the one below. So a feedback matrix is a projection here.
struct Level {
  Lesson lesson;  // without its sequences and its tape
  const float* bias;
  const std::uint8_t* kept;  // null, or dropout on its input: a flag for each value, and the scale of those that stay
  float scale;
  Grid first_u, first_c;  // [spans][batch]: the state before each span, which the forward pass writes
  Carried state;
  // For the backward pass. Of the gradients it uses those of the weights.
  Gradients gradients;
  Carried carried;
};

// `y` takes the last level's u.
void forward_in_spans(const std::vector<Level>& levels, Index span_steps, Grid x, Grid y);
// Either gradient may be null.
void backward_in_spans(const std::vector<Level>& levels, Index span_steps, Grid x, Grid d_y, Grid d_x);

}  // namespace leanlstm
