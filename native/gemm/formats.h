// What all products share: how each precision is stored, multiplied and turned back into floats.
#pragma once

namespace leanlstm {
namespace {

constexpr Index kPanelWidth = kPanelVectors * kLanes;

alignas(kLine) constexpr float kNoAddend[4 * kPanelWidth] = {};

// Where signed bytes can be multiplied, activations need no offset, and so sums need no `starts` to cancel it.
#ifdef LEANLSTM_MULTIPLIES_SIGNED_BYTES
constexpr int kInputOffset = 0;
#else
constexpr int kInputOffset = kLevelOffset;
#endif

// A term is four bytes of the operand: one float, a pair of int16, or a quad of int8.
struct Float32 {
  using Sum = Floats;
  static constexpr bool kInteger = false;
  static constexpr Index kVectorBytes = 4 * kLanes;
  static LEANLSTM_INLINE Floats weights(const char* from) { return load<Floats>(from); }
  static LEANLSTM_INLINE Floats input(const char* from) { return splat(load<float>(from)); }
  static LEANLSTM_INLINE Sum add(Sum sum, Floats w, Floats x) { return multiply_add(w, x, sum); }
};

// A term is a row of the operand, which holds it for one row of the product after another.
struct Transposed : Float32 {};

template <class Format>
constexpr bool kIsTransposed = false;
template <>
constexpr bool kIsTransposed<Transposed> = true;

#ifdef LEANLSTM_WIDENS_HALVES
using Float16 = Float32;
#else
struct Float16 : Float32 {
  static constexpr Index kVectorBytes = 2 * kLanes;
  static LEANLSTM_INLINE Floats weights(const char* from) { return load_halves(from); }
};
#endif

#ifdef LEANLSTM_WIDENS_BYTES
using Quads = Quad;
#else
using Quads = Ints;
#endif

struct Int8 {
  using Sum = Ints;
  static constexpr bool kInteger = true;
  static constexpr Index kVectorBytes = sizeof(Quads);
  static LEANLSTM_INLINE Quads weights(const char* from) { return load<Quads>(from); }
  static LEANLSTM_INLINE Quad input(const char* from) { return splat_quad(from); }
  static LEANLSTM_INLINE Sum add(Sum sum, Quads w, Quad x) { return add_dot(sum, w, x); }
};

struct Int16 : Int8 {
  static constexpr Index kVectorBytes = 4 * kLanes;
  static LEANLSTM_INLINE Ints weights(const char* from) { return load<Ints>(from); }
  static LEANLSTM_INLINE Ints input(const char* from) { return load<std::int32_t>(from) + Ints{}; }
  static LEANLSTM_INLINE Sum add(Sum sum, Ints w, Ints x) { return add_pairs(sum, w, x); }
};

// The low or the high four bits of each byte.
LEANLSTM_INLINE Ints half_of(Ints bytes, int half) { return Ints(Bits(bytes) >> 4 * half) & 0x0f0f0f0f; }

// A sparse int4 factor holds two blocks in one, and runs as int8.
struct SparseInt4 : Int8 {
  static LEANLSTM_INLINE Ints levels(const char* from, int half) {
    using Signed = std::int8_t __attribute__((vector_size(kLanes * 4)));
    return Ints(Signed(half_of(load<Ints>(from), half)) - 8);
  }
};

template <class Format>
constexpr bool kIsInt4 = false;
template <>
constexpr bool kIsInt4<SparseInt4> = true;

template <class Format>
constexpr Index kTermInputs = kIsInt4<Format>    ? kOctet
                              : Format::kInteger ? kQuad
                                                 : 1;
template <>
constexpr Index kTermInputs<Int16> = 2;

template <class Format>
LEANLSTM_INLINE Index term_count(const Factor& factor) {
  constexpr Index kInputs = kIsInt4<Format> ? kQuad : kTermInputs<Format>;
  return (factor.inputs + kInputs - 1) / kInputs;
}

LEANLSTM_INLINE const float* addend_of(const Product& p, Index row) { return row_of(p.addend, row); }

// The groups of units whose gates are a product's range of panels.
struct Groups {
  Index first, end;
};

LEANLSTM_INLINE Groups groups_of(const Product& p, Index gates) {
  const Index all = (p.factor->outputs / gates + kLanes - 1) / kLanes;
  return {p.first_panel * kPanelVectors / gates, lesser(all, (p.end_panel * kPanelVectors + gates - 1) / gates)};
}

// What the sums of the vector of outputs at `column` start from.
template <class Format>
LEANLSTM_INLINE typename Format::Sum first_sum(const std::int32_t* starts, Index column) {
  if constexpr (Format::kInteger && kInputOffset != 0) {
    return load<Ints>(starts + column);
  } else {
    return typename Format::Sum{};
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

// Writes one row of V vectors from its sums.
template <class Format, int V>
LEANLSTM_INLINE void finish_row(const Product& p, const float* scales, Index row, Index column,
                                const typename Format::Sum* sums) {
  float* out = opaque(p.out + row * p.out_stride + column);
  const float* addend = addend_of(p, row);
  addend = opaque(addend ? addend + column : kNoAddend);
  const Floats scale = row_scale<Format>(p.operand, row);
  LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
    store(out + v * kLanes, finished(sums[v], scales + v * kLanes, scale, load<Floats>(addend + v * kLanes)));
  }
}

}  // namespace
}  // namespace leanlstm
