// qemu 7.2 differs from every CPU with AVX2 in two ways: it faults on the lanes that a masked load leaves out, and it
// flushes subnormal halves as it widens them. Told that it runs there, the sweep steers clear of both.
#pragma once

#include <cstdlib>

namespace leanlstm::sweep {

inline const bool kEmulatedAvx2 = std::getenv("SWEEP_EMULATED_AVX2");

}  // namespace leanlstm::sweep
