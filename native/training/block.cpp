#include "training/block.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

namespace leanlstm {
namespace {

constexpr Index kSpareBytes = 64 << 20;  // that wait for their next use, in the whole process
constexpr Index kSlackBytes = 2 << 20;   // by which they may raise the peak of memory
constexpr std::size_t kMostSpares = 128;

// The oldest come first. Nobody waits for the lock, since a fork may have left it taken.
struct Spares {
  Spares() { pages.reserve(kMostSpares + 1); }  // so that giving back cannot fail

  void keep_at_most(Index most) {
    for (; bytes > most || pages.size() > kMostSpares; pages.erase(pages.begin())) bytes -= pages.front().bytes;
  }

  std::mutex lock;
  std::vector<FloatBlock::Pages> pages;
  Index bytes = 0, most_used = 0;
  std::atomic<Index> used = 0;  // by living blocks
};

Spares& spares() {
  static Spares& all = *new Spares;  // arrays may outlive static objects
  return all;
}

// The smallest that is large enough, but by no more than a quarter: an output may be kept for long.
// If there is none, spares make room for the fresh pages.
FloatBlock::Pages take_spare(Index bytes) {
  Spares& all = spares();
  const std::unique_lock held(all.lock, std::try_to_lock);
  if (!held) return {};
  const Index most = bytes + bytes / 4;
  auto best = all.pages.end();
  for (auto each = all.pages.begin(); each != all.pages.end(); ++each) {
    if (bytes <= each->bytes && each->bytes <= (best == all.pages.end() ? most : best->bytes)) best = each;
  }
  if (best == all.pages.end()) {
    const Index used = all.used + bytes;
    all.keep_at_most(std::max<Index>(all.most_used - used, 0) + kSlackBytes);
    return {};
  }
  FloatBlock::Pages found = std::move(*best);
  all.pages.erase(best);
  all.bytes -= found.bytes;
  return found;
}

}  // namespace

void FloatBlock::reserve(Index count) {
  const Index bytes = count * Index(sizeof(float)) + kLine;
  if (bytes <= pages_.bytes) return;
  give_back();
  if (!(pages_ = take_spare(bytes)).data) {
    pages_.arena.reserve(bytes);
    pages_.data = reinterpret_cast<float*>(pages_.arena.take(bytes));
    pages_.bytes = bytes;
  }
  spares().used += pages_.bytes;
}

void FloatBlock::give_back() {
  if (!pages_.data) return;
  Pages pages = std::exchange(pages_, {});
  Spares& all = spares();
  const Index used = all.used.fetch_sub(pages.bytes);
  const std::unique_lock held(all.lock, std::try_to_lock);
  if (!held) return;
  all.most_used = std::max(all.most_used, used);
  if (pages.bytes > kSpareBytes) return;
  all.bytes += pages.bytes;
  all.pages.push_back(std::move(pages));
  all.keep_at_most(kSpareBytes);
}

}  // namespace leanlstm
