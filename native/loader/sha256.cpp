#include "loader/sha256.h"

#include <algorithm>
#include <cmath>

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
