// A hash of a row's bits. All of the row counts, since the rows of a table may differ in one value, as one-hot ones do.
#pragma once

namespace leanlstm {
namespace {

std::uint32_t hash_row(const float* row, Index count) {
  Bits state = Bits(lane_numbers()) * 0x9e3779b9u, sum{};
  const auto absorb = [&](Floats values) {
    state += 0x3c6ef372u;
    const Bits mixed = (Bits(values) ^ Bits(values) >> 15 ^ state) * 0x85ebca6bu;
    sum += mixed ^ mixed >> 13;
  };
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) absorb(load<Floats>(row + at));
  if (at < count) absorb(load_first(row + at, count - at));
  return std::uint32_t(lane_sum(Ints(sum))) * 0xc2b2ae35u;
}

}  // namespace
}  // namespace leanlstm
