#include "loader/sha256.h"

#include <algorithm>
#include <cmath>

#if defined(__x86_64__) && !defined(_MSC_VER)
#define LEANLSTM_SHA_INSTRUCTIONS
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace leanlstm {
namespace {

// The standard's constants: the first 32 bits of the fractions of the square and cube roots of the first primes.
struct Constants {
  std::uint32_t first_state[8], rounds[64];

  Constants() {
    const auto fraction = [](double root) { return std::uint32_t((root - std::floor(root)) * 0x1p32); };
    for (int number = 2, found = 0; found < 64; ++number) {
      int divisor = 2;
      while (number % divisor) ++divisor;
      if (divisor < number) continue;
      if (found < 8) first_state[found] = fraction(std::sqrt(number));
      rounds[found++] = fraction(std::cbrt(number));
    }
  }
};

const Constants& constants() {
  static const Constants made;
  return made;
}

std::uint32_t rotated(std::uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

#ifdef LEANLSTM_SHA_INSTRUCTIONS
// Without them, the checksum takes most of the time to load a model.
bool has_sha_instructions() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA);
}

__attribute__((target("sha,sse4.1"))) void compress_by_instructions(std::uint32_t* state, const char* block) {
  const auto* rounds = reinterpret_cast<const __m128i*>(constants().rounds);
  const __m128i big_endian = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
  const __m128i first_abef = _mm_set_epi32(state[0], state[1], state[4], state[5]);
  const __m128i first_cdgh = _mm_set_epi32(state[2], state[3], state[6], state[7]);
  __m128i abef = first_abef, cdgh = first_cdgh, words[4];
#pragma GCC unroll 16
  for (int quad = 0; quad < 16; ++quad) {
    __m128i& own = words[quad % 4];
    if (quad < 4) {
      own = _mm_shuffle_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(block) + quad), big_endian);
    } else {
      const __m128i latest = words[(quad + 3) % 4], seventh = _mm_alignr_epi8(latest, words[(quad + 2) % 4], 4);
      own = _mm_sha256msg2_epu32(_mm_add_epi32(_mm_sha256msg1_epu32(own, words[(quad + 1) % 4]), seventh), latest);
    }
    const __m128i sums = _mm_add_epi32(own, _mm_loadu_si128(rounds + quad));
    cdgh = _mm_sha256rnds2_epu32(cdgh, abef, sums);
    abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_unpackhi_epi64(sums, sums));
  }
  std::uint32_t lanes[8];
  _mm_storeu_si128(reinterpret_cast<__m128i*>(lanes), _mm_add_epi32(abef, first_abef));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(lanes + 4), _mm_add_epi32(cdgh, first_cdgh));
  constexpr int kLanes[] = {3, 2, 7, 6, 1, 0, 5, 4};
  for (int letter = 0; letter < 8; ++letter) state[letter] = lanes[kLanes[letter]];
}
#endif

}  // namespace

Sha256::Sha256() { std::copy_n(constants().first_state, 8, state_); }

void Sha256::add(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::size_t held = length_ % 64, taken = std::min(64 - held, bytes.size());
    if (taken < 64) std::copy_n(bytes.data(), taken, waiting_ + held);
    if (held + taken == 64) compress(held ? waiting_ : bytes.data());
    length_ += taken;
    bytes.remove_prefix(taken);
  }
}

std::string Sha256::finish() {
  std::string tail = "\x80" + std::string((119 - length_ % 64) % 64, '\0'), text;
  for (int shift = 56; shift >= 0; shift -= 8) tail += char(8 * length_ >> shift);
  add(tail);
  for (int digit = 0; digit < 64; ++digit) text += "0123456789abcdef"[state_[digit / 8] >> (28 - digit % 8 * 4) & 15];
  return text;
}

void Sha256::compress(const char* block) {
#ifdef LEANLSTM_SHA_INSTRUCTIONS
  if (static const bool has_them = has_sha_instructions(); has_them) return compress_by_instructions(state_, block);
#endif
  const std::uint32_t* rounds = constants().rounds;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(block);
  std::uint32_t words[16], v[8];
  std::copy_n(state_, 8, v);
#pragma GCC unroll 64
  for (int round = 0; round < 64; ++round) {
    std::uint32_t& word = words[round % 16];
    if (round < 16) {
      word = std::uint32_t(bytes[0]) << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
      bytes += 4;
    } else {
      const std::uint32_t early = words[(round + 1) % 16], late = words[(round + 14) % 16];
      word += (rotated(early, 7) ^ rotated(early, 18) ^ early >> 3) + words[(round + 9) % 16] +
              (rotated(late, 17) ^ rotated(late, 19) ^ late >> 10);
    }
    // The eight variables change names in each round, and not places.
    const auto at = [&](int letter) -> std::uint32_t& { return v[(letter + 64 - round) % 8]; };
    const std::uint32_t a = at(0), e = at(4);
    at(7) += (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + ((e & at(5)) ^ (~e & at(6))) + rounds[round] + word;
    at(3) += at(7);
    at(7) += (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + ((a & at(1)) | (at(2) & (a | at(1))));
  }
  for (int letter = 0; letter < 8; ++letter) state_[letter] += v[letter];
}

}  // namespace leanlstm
