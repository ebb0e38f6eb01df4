// What all products share: how each precision is stored, multiplied and turned back into floats.
#pragma once

namespace leanlstm {
namespace {

constexpr Index kPanelWidth = kPanelVectors * kLanes;

alignas(kLine) constexpr float kNoAddend[4 * kPanelWidth] = {};

// A term is four bytes of the operand: one float, or a quad of int8.
struct Float32 {
  using Sum = Floats;
  static constexpr bool kInteger = false;
  static constexpr Index kVectorBytes = 4 * kLanes;
  static LEANLSTM_INLINE Floats weights(const char* from) { return load<Floats>(from); }
  static LEANLSTM_INLINE Floats input(const char* from) { return splat(load<float>(from)); }
  static LEANLSTM_INLINE Sum add(Sum sum, Floats w, Floats x) { return multiply_add(w, x, sum); }
};

struct Float16 : Float32 {
  static constexpr Index kVectorBytes = 2 * kLanes;
  static LEANLSTM_INLINE Floats weights(const char* from) { return load_halves(from); }
};

struct Int8 {
  using Sum = Ints;
  static constexpr bool kInteger = true;
  static constexpr Index kVectorBytes = 4 * kLanes;
  static LEANLSTM_INLINE Ints weights(const char* from) { return load<Ints>(from); }
  static LEANLSTM_INLINE Quad input(const char* from) { return splat_quad(from); }
  static LEANLSTM_INLINE Sum add(Sum sum, Ints w, Quad x) { return add_dot(sum, w, x); }
};

template <class Format>
LEANLSTM_INLINE Index term_count(const Factor& factor) {
  return Format::kInteger ? (factor.inputs + kQuad - 1) / kQuad : factor.inputs;
}

LEANLSTM_INLINE const float* addend_of(const Product& p, Index row) {
  return p.addend.rows ? p.addend.rows[row] : p.addend.data + row * p.addend.stride;
}

// What the sums of the vector of outputs at `column` start from.
template <class Format>
LEANLSTM_INLINE typename Format::Sum first_sum(const std::int32_t* starts, Index column) {
  if constexpr (Format::kInteger) {
    return load<Ints>(starts + column);
  } else {
    return Floats{};
  }
}

template <class Format>
LEANLSTM_INLINE Floats row_scale(const Operand& operand, Index row) {
  return Format::kInteger ? splat(operand.scales[row]) : Floats{};
}

// Adds partial sums. Integer ones may wrap on their way to a total that fits.
LEANLSTM_INLINE Floats joined(Floats a, Floats b) { return a + b; }
LEANLSTM_INLINE Ints joined(Ints a, Ints b) { return Ints(Bits(a) + Bits(b)); }

// Turns sums into outputs.
LEANLSTM_INLINE Floats finished(Floats sums, const float*, Floats, Floats addend) { return sums + addend; }
LEANLSTM_INLINE Floats finished(Ints sums, const float* scales, Floats row_scale, Floats addend) {
  return multiply_add(to_floats(sums) * load<Floats>(scales), row_scale, addend);
}

}  // namespace
}  // namespace leanlstm
