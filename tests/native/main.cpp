// Runs random cases on every instruction set that this CPU has.
//
//   sweep ROUNDS [FASTEST]
//
// A round has cases of every kind. FASTEST names the instruction set that must be the one chosen.
// The variable SWEEP_ONLY picks one kind, such as "library" to fuzz the C loader for long.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "cases.h"
#include "dispatch.h"
#include "executor/scratch.h"

// The pool takes no more threads than there are cores, and a small machine must test larger teams too.
#ifdef _WIN32
extern "C" int (*const __wrap___imp_GetProcessAffinityMask)() = [] { return 0; };
#else
extern "C" int __wrap_sched_getaffinity() { return -1; }
#endif

namespace leanlstm::sweep {
namespace {

struct Case {
  const char* name;
  void (*check)(Index, const Tables&);
  Index share;
};

constexpr Case kCases[] = {{"product", check_product, 4},   {"preview", check_preview, 1},
                           {"network", check_network, 1},   {"file", check_file, 1},
                           {"graph", check_graph, 1},       {"library", check_library, 1},
                           {"training", check_training, 1}, {"convolution", check_convolution, 1}};

std::atomic<int> failures{0};

void fail(const std::string& message) {
  std::fprintf(stderr, "FAILED %s\n", message.c_str());
  ++failures;
}

// Working memory belongs to the calling thread and only grows, so a case has a new thread lest it find room to spare.
std::thread start(const Case& kind, Index number, const Tables& tables) {
  return std::thread([&kind, number, &tables] {
    try {
      kind.check(number, tables);
    } catch (const std::exception& error) {
      fail(std::string(kind.name) + " " + std::to_string(number) + ": " + error.what());
    }
  });
}

void check_flushing() {
  volatile float tiny = 0x1p-126f, half = 0.5f, inside, after;
  {
    const KernelMode mode;
    inside = tiny * half;
  }
  after = tiny * half;
  if (inside != 0 || after == 0) fail("subnormals must be flushed within a call, and only there");
}

// Most cases have the workers to themselves. In every fourth round, all kinds compete for them.
void run_round(Index round, const Tables& tables) {
  std::vector<std::thread> callers;
  for (const Case& kind : kCases) {
    if (const char* only = std::getenv("SWEEP_ONLY"); only && std::string(only) != kind.name) continue;
    for (Index number = round * kind.share; number < (round + 1) * kind.share; ++number) {
      callers.push_back(start(kind, number, tables));
      if (round % 4 != 3) callers.back().join();
    }
  }
  for (std::thread& caller : callers) {
    if (caller.joinable()) caller.join();
  }
}

}  // namespace
}  // namespace leanlstm::sweep

int main(int count, char** arguments) {
  using namespace leanlstm::sweep;
  const int rounds = count > 1 ? std::atoi(arguments[1]) : 0;
  if (rounds < 1) {
    std::fputs("usage: sweep ROUNDS [FASTEST]\n", stderr);
    return 2;
  }
  Tables tables;
  std::string ran, lacked;
  for (const leanlstm::InstructionSet& set : leanlstm::instruction_sets()) {
    if (set.supported) tables.push_back(set.kernels);
    (set.supported ? ran : lacked) += std::string(" ") + set.kernels->name;
  }
  if (count > 2 && std::string(arguments[2]) != tables.back()->name) fail(std::string("chose ") + tables.back()->name);
  check_flushing();
  for (int round = 0; round < rounds; ++round) run_round(round, tables);
  std::printf("%d rounds, %d failures on%s\n", rounds, failures.load(), ran.c_str());
  if (!lacked.empty()) std::printf("not run, as this CPU lacks them:%s\n", lacked.c_str());
  return failures != 0;
}
