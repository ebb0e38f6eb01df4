// Finds the largest few values of a long row without sorting it, and computes those outputs again.
//
// The largest value of each vector is noted while the row is still in cache. A threshold that enough of these peaks
// reach leaves few vectors to read again, and a second threshold among their values settles the choice.
#pragma once

namespace leanlstm {
namespace {

constexpr float kNone = __builtin_nanf("");  // reaches no threshold
constexpr float kLowest = -__builtin_inff();

// The peaks of N vectors, each of which has been narrowed to kLanes / N lanes.
template <int N>
LEANLSTM_INLINE Floats narrowed(const float* values) {
  if constexpr (N == 1) {
    return load<Floats>(values);
  } else {
    return larger_of_pairs(narrowed<N / 2>(values), narrowed<N / 2>(values + N / 2 * kLanes));
  }
}

void note_peaks(const float* values, Index count, float* peaks) {
  constexpr Index kSquare = kLanes * kLanes;
  for (; count >= kSquare; count -= kSquare, values += kSquare, peaks += kLanes) store(peaks, narrowed<kLanes>(values));
  if (count == 0) return;
  float padded[kSquare];
  for (Index at = 0; at < kSquare; at += kLanes) store(padded + at, splat(kLowest));
  __builtin_memcpy(padded, values, count * sizeof(float));
  store(peaks, narrowed<kLanes>(padded));
}

// Floats as integers of the same order, and back.
LEANLSTM_INLINE std::int32_t mirrored(std::int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
LEANLSTM_INLINE float float_at(std::int64_t position) {
  const std::int32_t bits = mirrored(std::int32_t(position));
  return load<float>(&bits);
}

// At least the wanted number of values reach `low`, if there are that many. Only `above`, which is fewer, reach `high`.
struct Bracket {
  float low, high;
  Index above;
};

// Bisects until at most `enough` values reach `low`, or only ties are left. It pads `values` to whole vectors.
Bracket bracket(float* values, Index count, Index wanted, Index enough) {
  if (count <= wanted) return {kLowest, kNone, 0};
  store(values + count, splat(kNone));
  Floats least = splat(-kLowest), most = splat(kLowest);
  for (Index at = 0; at < count; at += kLanes) {
    least = at_most(least, load<Floats>(values + at));
    most = at_least(most, load<Floats>(values + at));
  }
  const auto top = [](Floats x) { return largest_lane(Ints(x) ^ (Ints(x) >> 31 & 0x7fffffff)); };
  std::int64_t low = ~top(-least), high = std::int64_t(top(most)) + 1;
  Index reached = count, above = 0;
  for (int turn = 0; reached > enough && high - low > 1; ++turn) {
    // Halving the values is quicker as a rule; halving the floats between them is sure to end.
    const float mean = 0.5f * float_at(low) + 0.5f * float_at(high);
    std::int64_t middle = mirrored(load<std::int32_t>(&mean));
    if (turn >= 16 || middle <= low || middle >= high) middle = (low + high) >> 1;
    const Floats threshold = splat(float_at(middle));
    Ints counts{};
    for (Index at = 0; at < count; at += kLanes) counts = load<Floats>(values + at) >= threshold ? counts + 1 : counts;
    const Index found = lane_sum(counts);
    const std::int64_t raise = -std::int64_t(found >= wanted);  // a mask, since a branch would be a coin toss
    low += (middle - low) & raise;
    reached += (found - reached) & raise;
    high += (middle - high) & ~raise;
    above += (found - above) & ~raise;
  }
  return {float_at(low), above ? float_at(high) : kNone, above};  // the float after zero is flushed to zero
}

Index select_largest(const Selection& given) {
  const Selection s = given;
  const Index vectors = (s.count + kLanes - 1) / kLanes;
  const float threshold = bracket(s.peaks, vectors, s.wanted, s.wanted + s.wanted / 4 + 2).low;
  store(s.peaks + vectors, splat(kNone));
  Index promising = 0, candidates = 0;
  for (Index at = 0; at < vectors; at += kLanes) {
    promising += keep_reaching(load<Floats>(s.peaks + at), threshold, at, s.values + promising, s.vectors + promising);
  }
  for (Index index = 0; index < promising; ++index) __builtin_prefetch(s.row + s.vectors[index] * kLanes);
  for (Index index = 0; index < promising; ++index) {
    const Index at = s.vectors[index] * kLanes;
    Floats values = at + kLanes <= s.count ? load<Floats>(s.row + at) : load_first(s.row + at, s.count - at);
    if (at + kLanes > s.count) values = lane_numbers() < int(s.count - at) ? values : splat(kNone);
    candidates += keep_reaching(values, threshold, at, s.values + candidates, s.chosen + candidates);
  }

  const Bracket cut = bracket(s.values, candidates, s.wanted, s.wanted);
  Index kept = 0, ties = s.wanted - cut.above;
  for (Index index = 0; index < candidates; ++index) {
    const bool sure = s.values[index] >= cut.high, tied = !sure & (s.values[index] >= cut.low) & (ties > 0);
    s.chosen[kept] = s.chosen[index];
    kept += sure | tied;
    ties -= tied;
  }
  return kept;
}

void recompute(const RowMajor& matrix, const float* bias, const float* x, const std::int32_t* chosen, Index count,
               float* out) {
  constexpr int kTogether = 8;  // rows come from far away, and this many can be on their way at once
  const Index whole = matrix.inputs / kLanes * kLanes;
  const Floats rest = load_first(x + whole, matrix.inputs - whole);
  for (Index first = 0; first < count; first += kTogether) {
    Index outputs[kTogether];
    const float* rows[kTogether];
    Floats sums[kTogether] = {};
    LEANLSTM_UNROLLED(int n = 0; n < kTogether; ++n) {
      outputs[n] = chosen[lesser(first + n, count - 1)];
      rows[n] = matrix.values + outputs[n] * matrix.stride;
    }
    const auto add = [&](Index at, Floats inputs) __attribute__((always_inline)) {
      LEANLSTM_UNROLLED(int n = 0; n < kTogether; ++n) {
        sums[n] = multiply_add(load<Floats>(rows[n] + at), inputs, sums[n]);
      }
    };
    for (Index at = 0; at < whole; at += kLanes) add(at, load<Floats>(x + at));
    if (whole < matrix.inputs) add(whole, rest);
    LEANLSTM_UNROLLED(int n = 0; n < kTogether; ++n) {
      out[outputs[n]] = lane_sum(sums[n]) + (bias ? bias[outputs[n]] : 0);
    }
  }
}

}  // namespace
}  // namespace leanlstm
