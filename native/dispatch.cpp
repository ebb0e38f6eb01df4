#include "dispatch.h"

#include <stdexcept>

#ifdef LEANLSTM_X86
#include <cpuid.h>
#endif

namespace leanlstm {
namespace tables {
extern const Kernels portable, portable8, portable16, avx2, avx512;
}

namespace {

#ifdef LEANLSTM_X86
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

// The compiler's checks include that the operating system saves the registers.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c(); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = {
      {&tables::portable16, true, true},  {&tables::portable8, true, true},       {&tables::portable, true, false},
#ifdef LEANLSTM_X86
      {&tables::avx2, has_avx2(), false}, {&tables::avx512, has_avx512(), false},
#endif
  };
  return sets;
}

const Kernels& kernels_named(std::string_view name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.supported && name == set.kernels->name) return *set.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the requested instruction set");
}

}  // namespace leanlstm
