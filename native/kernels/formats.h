// What all products share: how each precision is stored, multiplied and turned back into floats.
#pragma once

namespace leanlstm {
namespace {

constexpr Index kPanelWidth = kPanelVectors * kLanes;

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

// Turns the sums of one row of the operand into outputs.
template <class Format>
struct Finisher {
  LEANLSTM_INLINE Finisher(const Operand&, Index) {}
  LEANLSTM_INLINE Floats operator()(Floats sums, const float*, Index, Floats addend) const { return sums + addend; }
};

template <>
struct Finisher<Int8> {
  LEANLSTM_INLINE Finisher(const Operand& operand, Index row)
      : row_scale(splat(operand.scales[row])),
        offset(kWeightOffset ? std::uint32_t(operand.sums[row]) * kWeightOffset : 0) {}

  LEANLSTM_INLINE Floats operator()(Ints sums, const float* scales, Index output, Floats addend) const {
    return multiply_add(to_floats(Ints(Bits(sums) - offset)) * load<Floats>(scales + output), row_scale, addend);
  }

  Floats row_scale;
  std::uint32_t offset;
};

}  // namespace
}  // namespace leanlstm
