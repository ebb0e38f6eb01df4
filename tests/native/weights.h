// Random factors in no particular layout, and their products by the format's rules, one number at a time.
#pragma once

#include "random.h"

namespace leanlstm::sweep {

struct Weights {
  Precision precision;
  Form form;
  Index inputs, outputs;
  Index gates;
  Values values;     // [rows][inputs]; whole numbers in an integer factor
  Values scales;     // [rows]
  Values steps;      // [rows][groups]
  Values diagonals;  // [gates][inputs]

  bool is_integer() const { return precision != Precision::float32 && precision != Precision::float16; }
  Index rows() const { return form == Form::cp ? outputs / gates : outputs; }
  // These two take any place in the padding, too, where the row is -1.
  float at(Index row, Index input) const { return row >= 0 && input < inputs ? values[row * inputs + input] : 0; }
  float step(Index row, Index input) const {
    return row >= 0 && input < inputs ? steps[row * groups() + input / kGroup] : 1;
  }
  Index groups() const { return (inputs + kGroup - 1) / kGroup; }
};

// Its outputs are about `gain` times as large as its inputs. The form is random, too.
Weights random_weights(Random& random, Precision precision, Index inputs, Index outputs, Index gates, float gain = 1);
Weights random_weights(Random& random, Precision precision, Form form, Index inputs, Index outputs, Index gates,
                       float gain = 1);

struct Output {
  double value, allowed;  // nothing is allowed for integers
};

std::vector<Output> reference_product(const Weights& weights, const float* x);

}  // namespace leanlstm::sweep
