// The process's worker threads. They spin briefly after a job, in case another follows, and then sleep.
#pragma once

#include <atomic>
#include <cstdint>

#include "executor/scratch.h"

namespace leanlstm {

constexpr Index kMaxThreads = 64;

// As many of `wanted` as this process has cores for.
Index usable_threads(Index wanted);

// The calling thread and the workers that it has borrowed for one call. While another call has the workers, the team is
// the caller alone; results do not depend on its size. A forked child starts with no workers and makes its own.
class Team {
 public:
  explicit Team(Index wanted);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  Index size() const { return size_; }

  // Calls job(0) to job(members - 1) at the same time and waits for them. `job` must not throw.
  template <class Job>
  void run(Index members, const Job& job) {
    if (members == 1) return job(0);
    dispatch(members, [](const void* context, Index member) { (*static_cast<const Job*>(context))(member); }, &job);
  }

 private:
  void dispatch(Index members, void (*call)(const void*, Index), const void* context);

  class Pool* pool_ = nullptr;
  Index size_ = 1;
};

// Calls job(first, end, member) for shares of `count` items, on several threads if there is enough `work`, in values.
template <class Job>
void share_out(Index threads, Index count, Index work, const Job& job) {
  constexpr Index kSharedWork = 1 << 17;  // less takes about as long as handing it to a worker
  if (threads == 1 || work < kSharedWork) return job(0, count, 0);
  Team team(threads);
  team.run(team.size(), [&](Index member) {
    const KernelMode mode;
    job(count * member / team.size(), count * (member + 1) / team.size(), member);
  });
}

// How many steps one thread has finished, on a cache line of its own.
struct alignas(2 * kLine) Progress {
  std::atomic<std::int64_t> steps;
};

// Says that member `self` has finished `steps`, and waits until all `count` members have.
void meet(Progress* members, Index count, Index self, std::int64_t steps);

}  // namespace leanlstm
