#include "dispatch.h"

#include <stdexcept>

#ifdef LEANLSTM_X86
#include <cpuid.h>
#endif
#ifdef LEANLSTM_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace leanlstm {
namespace tables {
extern const Kernels portable, portable8, portable16, avx2, avx512, amx;
}

namespace {

#ifdef LEANLSTM_X86
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Features(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
};

// The compiler's checks include that the operating system saves the registers.
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && Features(1).ecx & bit_F16C;
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef LEANLSTM_AMX
// Linux lets a process use the tile registers only once it has asked.
bool has_amx() {
  constexpr unsigned kTileAndInt8 = 3u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return has_avx512() && (Features(7).edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = {
      {&tables::portable16, true, true},  {&tables::portable8, true, true},       {&tables::portable, true, false},
#ifdef LEANLSTM_X86
      {&tables::avx2, has_avx2(), false}, {&tables::avx512, has_avx512(), false},
#endif
#ifdef LEANLSTM_AMX
      {&tables::amx, has_amx(), false},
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
