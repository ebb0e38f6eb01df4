// Products with a block-sparse matrix. A strip is a row of blocks: sixteen outputs, and the blocks that they keep.
//
// As in dense.h, the order in which an output's terms are added depends on the factor alone.
#pragma once

#include "gemm/formats.h"

namespace leanlstm {
namespace {

constexpr int kStripVectors = kBlockOutputs / kLanes;

// Integers are read two blocks at a time.
template <class Format>
constexpr Layout kSparseLayout{kBlockOutputs, true, kBlockOutputs, kTermInputs<Format>,
                               (1 + Format::kInteger) * kBlockInputs};

// Some vectors of a strip, and where their outputs go.
struct StripPart {
  Index strip, first_vector;
  Index column, apart;  // of the first vector, and from one to the next
};

// R rows by V vectors. Unless `Whole`, only `units` lanes are outputs.
template <class Format, int R, int V, bool Whole>
LEANLSTM_INLINE void strip_tile(const Product& p, const Factor& factor, StripPart part, Index row, Index units) {
  // A turn is one block's four floats or, for int4 or a lone row, two blocks of integers; such strips have an even
  // number.
  constexpr int kTerms = Format::kInteger ? (R == 1 || kIsInt4<Format> ? 2 : 1) : kBlockInputs;
  constexpr int kChains = Format::kInteger ? (kLanes == 16 && R == 1 ? kTerms : 1) : 4 / kStripVectors;
  constexpr Index kTermBytes = kStripVectors * Format::kVectorBytes / (kIsInt4<Format> ? 2 : 1);
  const Index first_block = factor.first_blocks[part.strip];
  const Index first_output = part.strip * kBlockOutputs + part.first_vector * kLanes;
  const std::uint16_t *column = factor.columns + first_block,
                      *end = factor.columns + factor.first_blocks[part.strip + 1];
  const char* w = static_cast<const char*>(factor.weights) + part.first_vector * Format::kVectorBytes +
                  first_block * (Format::kInteger ? 1 : kBlockInputs) * kTermBytes;
  const char* x[R];
  typename Format::Sum sums[kChains][R][V] = {};
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    x[r] = opaque(static_cast<const char*>(p.operand.data) + (row + r) * p.operand.stride);
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v)
    sums[0][r][v] = first_sum<Format>(factor.starts, first_output + v * kLanes);
  }

  for (; column != end; column += Format::kInteger ? kTerms : 1, w += kTerms * kTermBytes) {
    LEANLSTM_UNROLLED(int term = 0; term < kTerms; ++term) {
      const Index at = 4 * (Format::kInteger ? Index(column[term]) : Index(*column) * kBlockInputs + term);
      decltype(Format::weights(w)) loaded[V];
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
        if constexpr (kIsInt4<Format>) {
          loaded[v] = Format::levels(w + v * Format::kVectorBytes, term);
        } else {
          loaded[v] = Format::weights(w + term * kTermBytes + v * Format::kVectorBytes);
        }
        if constexpr (R > 1) loaded[v] = in_register(loaded[v]);
      }
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
        const auto input = Format::input(x[r] + at);
        auto& chain = sums[term % kChains][r];
        LEANLSTM_UNROLLED(int v = 0; v < V; ++v) chain[v] = Format::add(chain[v], loaded[v], input);
      }
    }
  }

  const float* scales = Format::kInteger ? factor.scales + first_output : kNoAddend;
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    const float* addend = addend_of(p, row + r);
    addend = addend ? addend + part.column : kNoAddend;
    float* out = p.out + (row + r) * p.out_stride + part.column;
    const Floats scale = row_scale<Format>(p.operand, row + r);
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      auto total = sums[0][r][v];
      LEANLSTM_UNROLLED(int chain = 1; chain < kChains; ++chain) total = joined(total, sums[chain][r][v]);
      const Floats added = Whole ? load<Floats>(addend + v * part.apart) : load_first(addend, units);
      const Floats result = finished(total, scales + v * kLanes, scale, added);
      __builtin_memcpy(out + v * part.apart, &result, (Whole ? kLanes : units) * sizeof(float));
    }
  }
}

template <class Format, int R, int V, bool Whole>
LEANLSTM_INLINE void strip_rows(const Product& p, const Factor& factor, StripPart part, Index row, Index units) {
  for (; row + R <= p.rows; row += R) strip_tile<Format, R, V, Whole>(p, factor, part, row, units);
  if constexpr (R > 1) strip_rows<Format, R / 2, V, Whole>(p, factor, part, row, units);
}

template <class Format>
constexpr int kStripRows = Format::kInteger ? kLanes / 2 : kFloatRows;  // as many as the registers hold

// One vector, where a range of panels begins or ends within a strip.
template <class Format>
__attribute__((noinline)) void strip_vector(const Product& p, StripPart part, Index units) {
  if (units == kLanes) return strip_rows<Format, kStripRows<Format>, 1, true>(p, *p.factor, part, 0, units);
  strip_rows<Format, kStripRows<Format>, 1, false>(p, *p.factor, part, 0, units);
}

// The whole strips from `first` to `end`, counted within one gate. Those of the same units follow one another.
template <class Format, bool OneRow>
__attribute__((noinline)) void whole_strips(const Product& given, Index gates, Index first, Index end) {
  const Product p = given;
  const Factor factor = *p.factor;
  for (Index strip = first * gates, gate = 0; strip < end * gates; ++strip, gate = gate + 1 < gates ? gate + 1 : 0) {
    const StripPart part{strip, 0, (strip - gate) * kBlockOutputs + gate * kLanes, gates * kLanes};
    if constexpr (OneRow) {
      strip_tile<Format, 1, kStripVectors, true>(p, factor, part, 0, kLanes);
    } else {
      strip_rows<Format, kStripRows<Format>, kStripVectors, true>(p, factor, part, 0, kLanes);
    }
  }
}

template <class Format>
void multiply_sparse(const Product& p) {
  const Index gates = p.factor->gates ? p.factor->gates : 1;
  const Groups groups = groups_of(p, gates);
  // Outputs that no other gate follows are written in whole vectors.
  const Index hidden = gates > 1 ? p.factor->outputs / gates : groups.end * kLanes;
  const Index whole_end = lesser(groups.end, hidden / kLanes) / kStripVectors;
  for (Index group = groups.first; group < groups.end;) {
    const Index strip = group / kStripVectors, units = lesser(kLanes, hidden - group * kLanes);
    if (group % kStripVectors == 0 && strip < whole_end) {
      (p.rows == 1 ? whole_strips<Format, true> : whole_strips<Format, false>)(p, gates, strip, whole_end);
      group = whole_end * kStripVectors;
      continue;
    }
    for (Index gate = 0; gate < gates; ++gate) {
      const Index column = group * gates * kLanes + gate * units;
      strip_vector<Format>(p, {gates * strip + gate, group % kStripVectors, column, 0}, units);
    }
    ++group;
  }
}

}  // namespace
}  // namespace leanlstm
