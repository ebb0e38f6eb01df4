// Products with int4 weights. A lane holds eight inputs' levels, each plus 8 so that a mask unpacks it. A group of 32
// inputs is summed on its own, from a start that takes the 8s out again, and then multiplied by its whole step.
#pragma once

#include "gemm/formats.h"

namespace leanlstm {
namespace {

#ifndef LEANLSTM_SUMS_GROUPS_IN_SHORTS
using LaneShorts = std::int16_t __attribute__((vector_size(kLanes * 2)));

LEANLSTM_INLINE Ints add_nibbles(Ints group, Ints nibbles, Quad x) { return add_dot(group, nibbles, x); }
LEANLSTM_INLINE Ints negated_group(Ints group) { return -group; }
LEANLSTM_INLINE Ints load_steps(const void* from) { return __builtin_convertvector(load<LaneShorts>(from), Ints) >> 8; }
LEANLSTM_INLINE Ints add_group(Ints sums, Ints group, Ints steps) { return joined(sums, group * steps); }
#endif

constexpr Index kGroupOctets = kGroup / kOctet;
// The unpacking fills the CPU's window, which then sees too few loads. So a lone row fetches kLead bytes ahead in a
// factor of kFar bytes or more, unless it is warm; from a cache, that would cost a tenth of the speed.
constexpr Index kLead = 8192, kFar = 2 << 20;

void start_groups(const std::uint8_t* levels, Index count, std::int32_t* starts) {
  for (Index first = 0; first < count; first += kGroup) {
    Ints group{};
    for (Index at = first; at < lesser(count, first + kGroup); at += kOctet) {
      group = add_nibbles(group, Ints{} + 0x08080808, splat_quad(levels + at));
      group = add_nibbles(group, Ints{} + 0x08080808, splat_quad(levels + at + kQuad));
    }
    *starts++ = negated_group(group)[0];
  }
}

// Some vectors of a panel that is `width` vectors wide.
struct NibblePanel {
  const char *weights, *steps;
  Index width, steps_stride, column;
  Index bytes;
  const char *next, *next_steps;  // of the panel that is read after it, or else its own
};

template <int R, int V, bool Fetch = false>
LEANLSTM_INLINE void nibble_tile(const Product& p, const NibblePanel& panel, Index row, const char* ahead) {
  const Index x_stride = p.operand.stride, w_stride = panel.width * Int8::kVectorBytes;
  const char* x = static_cast<const char*>(p.operand.data) + row * x_stride;
  const char *starts = x + group_starts_at(p.factor->inputs), *w = panel.weights, *steps = panel.steps;
  Ints sums[R][V], groups[R][V];
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) sums[r][v] = first_sum<Int8>(p.factor->starts + panel.column, v * kLanes);
  }

  const auto add_octet = [&]() __attribute__((always_inline)) {
    if constexpr (R > 1) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += kLine;
    }
    Ints packed[V];
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      packed[v] = load<Ints>(w + v * Int8::kVectorBytes);
      if constexpr (R == 1) packed[v] = in_register(packed[v]);
    }
    LEANLSTM_UNROLLED(int half = 0; half < 2; ++half) {
      Ints nibbles[V];
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) nibbles[v] = half_of(packed[v], half);
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
        const Quad input = splat_quad(x + r * x_stride + half * kQuad);
        LEANLSTM_UNROLLED(int v = 0; v < V; ++v) groups[r][v] = add_nibbles(groups[r][v], nibbles[v], input);
      }
    }
    x += kOctet;
    w += w_stride;
  };

  for (Index left = (p.factor->inputs + kOctet - 1) / kOctet; left > 0; left -= kGroupOctets) {
    LEANLSTM_UNROLLED(int r = 0; r < R; ++r) {
      const Ints start = load<std::int32_t>(starts + r * x_stride) + Ints{};
      LEANLSTM_UNROLLED(int v = 0; v < V; ++v) groups[r][v] = start;
    }
    if constexpr (Fetch) {
      const Index lead = w - panel.weights + lesser(kLead, panel.bytes);
      const char* wanted = lead < panel.bytes ? panel.weights + lead : panel.next + (lead - panel.bytes);
      LEANLSTM_UNROLLED(int at = 0; at < kGroupOctets * V * Int8::kVectorBytes; at += kLine)
      __builtin_prefetch(wanted + at);
      __builtin_prefetch(panel.next_steps + (steps - panel.steps));
    }
    if (left >= kGroupOctets) {
      LEANLSTM_UNROLLED(int octet = 0; octet < kGroupOctets; ++octet) add_octet();
    } else {
      for (Index octet = 0; octet < left; ++octet) add_octet();
    }
    LEANLSTM_UNROLLED(int v = 0; v < V; ++v) {
      const Ints step = load_steps(steps + 2 * v * kLanes);
      LEANLSTM_UNROLLED(int r = 0; r < R; ++r) sums[r][v] = add_group(sums[r][v], groups[r][v], step);
    }
    starts += sizeof(std::int32_t);
    steps += panel.steps_stride;
  }
  const Product local = p;
  const float* scales = opaque(p.factor->scales + panel.column);
  LEANLSTM_UNROLLED(int r = 0; r < R; ++r) finish_row<Int8, V>(local, scales, row + r, panel.column, sums[r]);
}

template <int R, int V, bool Fetch = false>
LEANLSTM_INLINE void nibble_rows(const Product& p, const NibblePanel& panel, Index row, const char* ahead) {
  for (; row + R <= p.rows; row += R, ahead = panel.weights) nibble_tile<R, V, Fetch>(p, panel, row, ahead);
  if constexpr (R > 1) nibble_rows<R - 1, V>(p, panel, row, panel.weights);
}

template <int R, int V, bool Fetch = false>
__attribute__((noinline)) void nibble_panel(const Product& p, NibblePanel panel) {
  // The first tile of each part fetches its share of the next panel.
  const char* ahead = panel.next;
  for (Index part = 0; part < panel.width; part += V, ahead += panel.bytes * V / kPanelVectors) {
    nibble_rows<R, V, Fetch>(p, panel, 0, ahead);
    panel.weights += V * Int8::kVectorBytes;
    panel.steps += V * 2 * kLanes;
    panel.column += V * kLanes;
  }
}

void multiply_nibbles(const Product& p) {
  static constexpr struct Ones {
    char bytes[2 * kPanelWidth];
    constexpr Ones() : bytes() {
      for (char& byte : bytes) byte = 1;
    }
  } kOnes;
  const Factor& factor = *p.factor;
  const Index vectors = (factor.outputs + kLanes - 1) / kLanes;
  const Index bytes = (factor.inputs + kOctet - 1) / kOctet * kPanelVectors * Int8::kVectorBytes;
  const Index steps_bytes = (factor.inputs + kGroup - 1) / kGroup * 2 * kPanelWidth;
  const bool fetch = !p.warm && factor.outputs * factor.inputs / 2 >= kFar;
  for (Index left = p.end_panel - p.first_panel; left > 0; --left) {
    const Index index = p.backwards ? p.first_panel + left - 1 : p.end_panel - left;
    const Index width = lesser(kPanelVectors, vectors - index * kPanelVectors);
    const Index next = left > 1 ? index + (p.backwards ? -1 : 1) : p.next_panel < 0 ? index : p.next_panel;
    const auto weights = [&](Index at) { return static_cast<const char*>(factor.weights) + at * bytes; };
    const auto steps = [&](Index at) { return factor.steps ? factor.steps + at * steps_bytes : kOnes.bytes; };
    const NibblePanel panel{weights(index),      steps(index), width,         factor.steps ? 2 * width * kLanes : 0,
                            index * kPanelWidth, bytes,        weights(next), steps(next)};
    if (width < kPanelVectors) {
      nibble_panel<2, 1>(p, panel);
    } else if (p.rows == 1) {
      (fetch ? nibble_panel<1, kPanelVectors, true> : nibble_panel<1, kPanelVectors>)(p, panel);
    } else {
      nibble_panel<kLanes == 16 ? 6 : 4, 2>(p, panel);
    }
  }
}

}  // namespace
}  // namespace leanlstm
