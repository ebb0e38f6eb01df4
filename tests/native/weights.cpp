#include "weights.h"

#include <algorithm>
#include <cmath>

#include "emulator.h"

namespace leanlstm::sweep {
namespace {

float cut_to_half(float value) {
  if (kEmulatedAvx2 && std::abs(value) < 0x1p-14f) return 0;
  const int last_bit = value == 0 ? 0 : std::max(std::ilogb(value) - 10, -24);
  return std::ldexp(std::trunc(std::ldexp(value, -last_bit)), last_bit);
}

void draw_row(Random& random, Weights& w, Index row, float limit) {
  float* values = &w.values[row * w.inputs];
  const bool extreme = random.one_in(4);  // where sums of 16 bits would saturate
  for (Index input = 0; input < w.inputs; ++input) {
    if (w.precision == Precision::int4) {
      values[input] = (extreme ? random.pick({-8, 7}) : random.between(-8, 7)) * w.step(row, input);
    } else if (w.precision == Precision::int16) {
      const Index most = std::min<Index>(32767, (1 << 20) / w.inputs);
      values[input] = extreme ? most : random.between(-most, most);
    } else if (w.precision == Precision::int8) {
      const float level = extreme ? random.pick({-127, 127}) : random.between(-127, 127);
      values[input] = input % 2 ? std::clamp(level, -128 - values[input - 1], 128 - values[input - 1]) : level;
    } else {
      values[input] = w.precision == Precision::float16 ? cut_to_half(random.within(limit)) : random.within(limit);
    }
  }
}

void drop_blocks(Random& random, Weights& w) {
  const Index part = w.gates ? w.outputs / w.gates : w.outputs, rarity = random.between(1, 4);
  for (Index first = 0, end = 0; first < w.outputs; first = end) {
    end = std::min(first + kBlockOutputs, (first / part + 1) * part);
    for (Index input = 0; input < w.inputs; input += kBlockInputs) {
      if (random.one_in(rarity)) continue;
      for (Index row = first; row < end; ++row) {
        std::fill_n(&w.values[row * w.inputs + input], std::min(kBlockInputs, w.inputs - input), 0.0f);
      }
    }
  }
}

// Rounds a row in place, and returns its scale.
float round_to_levels(Values& x, float limit) {
  float peak = 0x1p-100f;
  for (float value : x) peak = std::max(peak, std::abs(value));
  for (float& value : x) value = std::nearbyint(value * (limit / peak));
  return peak * (1 / limit);
}

}  // namespace

Weights random_weights(Random& random, Precision precision, Index inputs, Index outputs, Index gates, float gain) {
  const bool shareable = gates && precision != Precision::int4;
  const Form form = random.pick({Form::dense, Form::sparse, shareable ? Form::cp : Form::dense});
  return random_weights(random, precision, precision == Precision::int16 ? Form::dense : form, inputs, outputs, gates,
                        gain);
}

Weights random_weights(Random& random, Precision precision, Form form, Index inputs, Index outputs, Index gates,
                       float gain) {
  Weights w{precision, form, inputs, outputs, gates, {}, {}, {}, {}};
  const float limit = gain / std::sqrt(float(inputs));
  const bool stepped = precision == Precision::int4 && form == Form::dense && !random.one_in(3);
  for (Index left = w.rows() * w.groups(); left > 0; --left) {
    const Index sign = random.pick({-1, 1});
    w.steps.push_back(stepped ? sign * random.between(1, 15) : 1);
  }
  const float largest = precision == Precision::int4 && !stepped ? 8 : precision == Precision::int16 ? 32767 : 127;
  w.values.resize(w.rows() * inputs);
  for (Index row = 0; row < w.rows(); ++row) {
    draw_row(random, w, row, limit);
    w.scales.push_back((1 + random.within(0.5f)) * limit / largest);
  }
  if (form == Form::sparse) drop_blocks(random, w);
  if (form == Form::cp) w.diagonals = random.values(gates * inputs);
  return w;
}

std::vector<Output> reference_product(const Weights& w, const float* x) {
  std::vector<Output> outputs;
  for (Index copy = 0; copy < w.outputs / w.rows(); ++copy) {
    Values read(x, x + w.inputs);
    for (Index at = 0; w.form == Form::cp && at < w.inputs; ++at) read[at] *= w.diagonals[copy * w.inputs + at];
    const float scale = w.is_integer() ? round_to_levels(read, w.precision == Precision::int16 ? 2047 : 127) : 1;
    for (Index row = 0; row < w.rows(); ++row) {
      const float *values = &w.values[row * w.inputs], *inputs = read.data();
      double sum = 0, size = 0;
      for (Index at = 0; at < w.inputs; ++at) {
        const double term = double(values[at]) * inputs[at];
        sum += term;
        size += std::abs(term);
      }
      outputs.push_back(w.is_integer() ? Output{float(sum) * w.scales[row] * scale, 0} : Output{sum, 2e-6 * size});
    }
  }
  return outputs;
}

}  // namespace leanlstm::sweep
