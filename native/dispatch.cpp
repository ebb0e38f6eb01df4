#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

namespace leanlstm {
namespace tables {
extern const Kernels portable, portable8, portable16, avx2, avx512bw, avx512, neon, neondot;
}

namespace {

#if defined(LEANLSTM_WITH_AVX2) || defined(LEANLSTM_WITH_AVX512BW) || defined(LEANLSTM_WITH_AVX512)
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

// The compiler's checks include that the operating system saves the registers.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c(); }
#endif

#if defined(LEANLSTM_WITH_AVX512BW) || defined(LEANLSTM_WITH_AVX512)
bool has_avx512bw() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

#ifdef LEANLSTM_WITH_NEONDOT
// The two numbers are spelled out, since older system headers lack their names.
bool has_dot_product() {
#if defined(__linux__)
  constexpr unsigned long kAsimdDotProduct = 1 << 20;
  return getauxval(AT_HWCAP) & kAsimdDotProduct;
#elif defined(__APPLE__)
  int present = 0;
  std::size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(_WIN32)
  constexpr DWORD kArmV82DotProduct = 43;
  return IsProcessorFeaturePresent(kArmV82DotProduct);
#else
  return false;
#endif
}
#endif

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = {
#ifdef LEANLSTM_WITH_PORTABLE16
      {&tables::portable16, true, true},
#endif
#ifdef LEANLSTM_WITH_PORTABLE8
      {&tables::portable8, true, true},
#endif
      {&tables::portable, true, false},
#ifdef LEANLSTM_WITH_AVX2
      {&tables::avx2, has_avx2(), false},
#endif
#ifdef LEANLSTM_WITH_AVX512BW
      {&tables::avx512bw, has_avx512bw(), false},
#endif
#ifdef LEANLSTM_WITH_AVX512
      {&tables::avx512, has_avx512bw() && __builtin_cpu_supports("avx512vnni"), false},
#endif
#ifdef LEANLSTM_WITH_NEON
      {&tables::neon, true, false},
#endif
#ifdef LEANLSTM_WITH_NEONDOT
      {&tables::neondot, has_dot_product(), false},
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
