// Dynamic precision's detector, exactly as core/maps/detector.py has it.
#pragma once

namespace leanlstm {
namespace {

enum Field { kPhase, kCount, kLow, kHigh, kSteps, kWideSteps };
constexpr float kProfile = 0, kStable = 1, kPeak = 2;

void choose_tiles(const Watch& given, std::uint8_t* wide) {
  const Watch w = given;
  for (Index first = w.first_unit; first < w.end_unit; first += kTile, ++wide) {
    if (w.detector->threshold >= 0) {
      std::uint32_t mixed = std::uint32_t(w.memory[kSteps * w.stride + first]) * 0x9e3779b9u + std::uint32_t(first);
      mixed = (mixed ^ mixed >> 15) * 0x85ebca6bu;
      *wide = Index((mixed ^ mixed >> 13) * 0xc2b2ae35u >> 16) >= w.detector->threshold;
      continue;
    }
    const Index units = lesser(kTile, w.end_unit - first);
    Ints peaks{};
    LEANLSTM_UNROLLED(int at = 0; at < kTile; at += kLanes) {
      peaks -= (load<Floats>(w.memory + kPhase * w.stride + first + at) == kPeak) & (lane_numbers() < int(units - at));
    }
    *wide = lane_sum(peaks) * kTile >= w.detector->peaks * units;
  }
}

void watch_cells(const Watch& given, const std::uint8_t* wide, const float* cells) {
  const Watch w = given;
  const Detector d = *w.detector;
  for (Index at = w.first_unit; at < w.end_unit; at += kLanes) {
    const auto field = [&](Field index) { return load<Floats>(w.memory + index * w.stride + at); };
    const Ints real = lane_numbers() < int(w.end_unit - at);
    const auto set = [&](Field index, Floats x) { store(w.memory + index * w.stride + at, real ? x : field(index)); };
    const Floats c = load<Floats>(cells + at), phase = field(kPhase), zero{};
    const Ints profiling = phase == kProfile, fresh = field(kCount) == 0;
    const Floats low = profiling & (fresh | (c < field(kLow))) ? c : field(kLow);
    const Floats high = profiling & (fresh | (c > field(kHigh))) ? c : field(kHigh);
    const Floats room = (high - low) * d.margin;
    const Ints outside = (c < low - room) | (c > high + room);
    const Floats then = profiling ? splat(kProfile) : outside ? splat(kPeak) : splat(kStable);
    const Floats count = then == phase ? field(kCount) + 1 : zero;
    const Ints over = count >= (profiling ? splat(d.profile_steps)
                                : outside ? splat(d.peak_steps)
                                          : splat(d.stable_steps));
    set(kPhase, over ? (profiling ? splat(kStable) : splat(kProfile)) : then);
    set(kCount, over ? zero : count);
    set(kLow, low);
    set(kHigh, high);
    set(kSteps, field(kSteps) + 1);
    set(kWideSteps, field(kWideSteps) + float(wide[(at - w.first_unit) / kTile]));
  }
}

}  // namespace
}  // namespace leanlstm
