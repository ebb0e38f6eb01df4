#include "dispatch.h"

#include <cctype>
#include <cstdlib>

#include "loader/array.h"

#ifdef _WIN32
#include "win32.h"
#endif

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
extern const Kernels portable, portable8, portable16, avx2, avx512bw, neon, neondot, simd128;
extern const IntegerKernels avxvnni, avxvnni_evex, avx512, relaxed, relaxed_signed;
}  // namespace tables

namespace {

template <const IntegerKernels& own>
const Kernels* extended(const Kernels& base) {
  static Kernels all = base;
  all.name = own.name, all.multiply = own.multiply, all.row_product = own.row_product;
  all.start_groups = own.start_groups, all.widens_bytes = false;
  return &all;
}

#if defined(__x86_64__)
// Asked of the CPU itself, since the compiler's __builtin_cpu_supports does not link with clang-cl.
struct Features {
  bool avx2, avx_vnni, avx512bw, avx512_vnni;

  Features() {
    struct {
      unsigned a, b, c, d;
    } basic{}, more{}, later{};
    __get_cpuid(1, &basic.a, &basic.b, &basic.c, &basic.d);
    __get_cpuid_count(7, 0, &more.a, &more.b, &more.c, &more.d);
    if (more.a >= 1) __get_cpuid_count(7, 1, &later.a, &later.b, &later.c, &later.d);
    const auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
    unsigned saved = 0, upper;  // the registers that the operating system saves
    if (has(basic.c, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
#ifdef __APPLE__
    saved |= 0xe0;  // macOS begins to save those of AVX-512 at their first use
#endif
    avx2 = has(saved, 0x06) && has(basic.c, bit_AVX | bit_FMA | bit_F16C) && has(more.b, bit_AVX2);
    avx_vnni = avx2 && has(later.a, 1 << 4);
    avx512bw = avx2 && has(saved, 0xe0) && has(more.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    avx512_vnni = avx512bw && has(more.c, bit_AVX512VNNI);
  }
};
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

#ifdef LEANLSTM_WITH_RELAXED
// Multiplies every level by weights at the format's limits. A host without relaxed SIMD fails too; see
// js/src/engine.js.
bool is_exact(const IntegerKernels& kernels) {
  constexpr std::int8_t kWeights[4][kQuad] = {
      {127, 1, -127, -1}, {-64, -64, -1, -127}, {64, 64, 1, 127}, {127, -127, 3, -5}};
  constexpr std::int32_t kSums[] = {0, -256, 256, -2};
  constexpr float kOnes[] = {1, 1, 1, 1};
  std::int32_t starts[4];
  for (int lane = 0; lane < 4; ++lane) starts[lane] = -kLevelOffset * kSums[lane];
  const Factor factor{Precision::int8, kQuad, 4, kWeights, kOnes, starts, nullptr, nullptr, nullptr, nullptr, 0};
  for (int level = -127; level <= 127; ++level) {
    const std::uint8_t byte = level + kLevelOffset, quad[] = {byte, byte, byte, byte};
    float found[4];
    kernels.multiply({&factor, {quad, 0, kOnes}, 1, 0, 1, false, {}, found, 0});
    for (int lane = 0; lane < 4; ++lane) {
      if (found[lane] != level * kSums[lane]) return false;
    }
  }
  return true;
}
#endif

std::string variable(const char* name) {
#ifdef _WIN32
  return win32::variable(name);
#else
  const char* value = std::getenv(name);
  return value ? value : "";
#endif
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = {
#ifdef LEANLSTM_WITH_PORTABLE16
      {&tables::portable16, true, true},
#endif
#ifdef LEANLSTM_WITH_PORTABLE8
      {&tables::portable8, true, true},
#endif
#ifdef LEANLSTM_WITH_AVXVNNI_EVEX
      {extended<tables::avxvnni_evex>(tables::avx2), Features().avx512_vnni, true},
#endif
#ifdef LEANLSTM_WITH_PORTABLE
      {&tables::portable, true, false},
#endif
#ifdef LEANLSTM_WITH_RELAXED
      {&tables::simd128, true, false},
      {extended<tables::relaxed>(tables::simd128), is_exact(tables::relaxed), false},
      {extended<tables::relaxed_signed>(tables::simd128), is_exact(tables::relaxed_signed), false},
#endif
#ifdef LEANLSTM_WITH_AVX2
      {&tables::avx2, Features().avx2, false},
#endif
#ifdef LEANLSTM_WITH_AVXVNNI
      {extended<tables::avxvnni>(tables::avx2), Features().avx_vnni, false},
#endif
#ifdef LEANLSTM_WITH_AVX512BW
      {&tables::avx512bw, Features().avx512bw, false},
#endif
#ifdef LEANLSTM_WITH_AVX512
      {extended<tables::avx512>(tables::avx512bw), Features().avx512_vnni, false},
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

const Kernels& active_kernels() {
  std::string forced, usable;
  for (const unsigned char code : variable("LEANLSTM_ISA")) {
    if (!std::isspace(code)) forced += std::isprint(code) ? char(std::tolower(code)) : '?';
  }
  bool built = false;
  for (auto set = instruction_sets().rbegin(); set != instruction_sets().rend(); ++set) {
    if (set->supported && (forced.empty() || forced == set->kernels->name)) return *set->kernels;
    if (set->supported) usable += (usable.empty() ? "" : ", ") + std::string(set->kernels->name);
    built |= forced == set->kernels->name;
  }
  refuse("LEANLSTM_ISA is '", forced, "', which ", built ? "this CPU cannot run" : "is no instruction set of ours",
         "; choose from ", usable);
}

}  // namespace leanlstm
