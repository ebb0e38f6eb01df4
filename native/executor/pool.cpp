#include "executor/pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef _WIN32
#include "win32.h"
#else
#include <pthread.h>
#include <sched.h>
#endif

namespace leanlstm {
namespace {

constexpr auto kSpinBeforeSleep = std::chrono::microseconds(200);
constexpr int kSpinsBeforeYield = 256;  // the thread that we wait for may need this very core

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // most cores spend no time at all on `yield`
#endif
}

template <class Condition>
void spin_until(const Condition& done) {
  for (int spins = 0; !done(); spins = std::min(spins + 1, kSpinsBeforeYield)) relax(spins);
}

// Affinity can shrink after an engine is made, as when a server pins its forked workers.
Index allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#elif defined(_WIN32)
  if (const Index allowed = win32::allowed_cores()) return allowed;
#endif
  return kMaxThreads;
}

struct alignas(2 * kLine) Worker {
  std::atomic<bool> busy{false};
  void (*call)(const void*, Index) = nullptr;
  const void* context = nullptr;
  std::mutex mutex;
  std::condition_variable wake;

  void start(void (*new_call)(const void*, Index), const void* new_context) {
    call = new_call;
    context = new_context;
    {
      std::lock_guard lock(mutex);
      busy.store(true, std::memory_order_release);
    }
    wake.notify_one();
  }

  void serve(Index member) {
    const auto has_job = [this] { return busy.load(std::memory_order_acquire); };
    for (;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      spin_until([&] { return has_job() || std::chrono::steady_clock::now() > bedtime; });
      if (!has_job()) {
        std::unique_lock lock(mutex);
        wake.wait(lock, has_job);
      }
      call(context, member);
      busy.store(false, std::memory_order_release);
    }
  }
};

}  // namespace

Index usable_threads(Index wanted) { return wanted > 1 ? std::min({wanted, kMaxThreads, allowed_cores()}) : wanted; }

// Never destroyed: its threads outlive the interpreter's shutdown, and a forked child must not touch their locks.
class Pool {
 public:
  static Pool* borrow() {
    Pool* pool = current.load(std::memory_order_acquire);
    if (!pool) {
      Pool* made = new Pool;
      if (current.compare_exchange_strong(pool, made)) {
        pool = made;
      } else {
        delete made;
      }
    }
    return pool->lent.exchange(true, std::memory_order_acquire) ? nullptr : pool;
  }

  // Returns how many members there are, which is fewer than wanted if the system refuses a thread.
  Index grow(Index wanted) {
    try {
      for (; members < wanted; ++members) std::thread(&Worker::serve, &workers[members], members).detach();
    } catch (const std::system_error&) {
    }
    return std::min(members, wanted);
  }

  static inline std::atomic<Pool*> current{nullptr};
  std::atomic<bool> lent{false};
  Index members = 1;  // member 0 is the caller
  Worker workers[kMaxThreads];
};

#ifndef _WIN32
[[maybe_unused]] static const int fork_handler = pthread_atfork(nullptr, nullptr, [] { Pool::current = nullptr; });
#endif

Team::Team(Index wanted) {
  wanted = usable_threads(wanted);
  if (wanted > 1 && (pool_ = Pool::borrow())) size_ = pool_->grow(wanted);
}

Team::~Team() {
  if (pool_) pool_->lent.store(false, std::memory_order_release);
}

void Team::dispatch(Index members, void (*call)(const void*, Index), const void* context) {
  for (Index member = 1; member < members; ++member) pool_->workers[member].start(call, context);
  call(context, 0);
  for (Index member = 1; member < members; ++member) {
    spin_until([&] { return !pool_->workers[member].busy.load(std::memory_order_acquire); });
  }
}

void meet(Progress* members, Index count, Index self, std::int64_t steps) {
  members[self].steps.store(steps, std::memory_order_release);
  for (Index other = 0; other < count; ++other) {
    spin_until([&] { return members[other].steps.load(std::memory_order_acquire) >= steps; });
  }
}

}  // namespace leanlstm
