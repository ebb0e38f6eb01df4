// The kinds of case. Each draws one from its number, runs it on all the given instruction sets, and throws if one errs.
#pragma once

#include <cmath>
#include <stdexcept>
#include <string>

#include "random.h"

namespace leanlstm::sweep {

using Tables = std::vector<const Kernels*>;

void check_product(Index number, const Tables& tables);
void check_preview(Index number, const Tables& tables);
void check_convolution(Index number, const Tables& tables);
void check_network(Index number, const Tables& tables);
void check_file(Index number, const Tables& tables);
void check_graph(Index number, const Tables& tables);
void check_library(Index number, const Tables& tables);
void check_training(Index number, const Tables& tables);

// A NaN matches only a NaN.
inline void expect_near(const Kernels& kernels, const char* what, float found, double wanted, double allowed) {
  if (std::isnan(wanted) ? std::isnan(found) : std::abs(found - wanted) <= allowed) return;
  throw std::runtime_error(std::string(kernels.name) + ", " + what + ": " + std::to_string(found) + " in place of " +
                           std::to_string(wanted));
}

// The tolerance is relative for values over 1.
inline void expect_all_near(const Kernels& kernels, const char* what, const Values& found, const Values& wanted,
                            double tolerance) {
  for (std::size_t at = 0; at < wanted.size(); ++at) {
    expect_near(kernels, what, found.at(at), wanted[at], tolerance * std::fmax(1, std::abs(wanted[at])));
  }
}

}  // namespace leanlstm::sweep
