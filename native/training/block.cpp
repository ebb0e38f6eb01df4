#include "training/block.h"

#include <list>
#include <mutex>

namespace leanlstm {
namespace {

constexpr Index kSpareBytes = 64 << 20;  // that wait for their next use, in the whole process

// The oldest come first. Nobody waits for the lock, since a fork may have left it taken.
struct Spares {
  std::mutex lock;
  std::list<Block::Pages> pages;
  Index bytes = 0;
};

Spares& spares() {
  static Spares& all = *new Spares;  // arrays may outlive static objects
  return all;
}

// The smallest that is large enough, if at least half of it is needed.
Block::Pages take_spare(Index bytes) {
  Spares& all = spares();
  const std::unique_lock held(all.lock, std::try_to_lock);
  if (!held) return {};
  auto best = all.pages.end();
  for (auto each = all.pages.begin(); each != all.pages.end(); ++each) {
    if (bytes <= each->bytes && each->bytes <= (best == all.pages.end() ? 2 * bytes : best->bytes)) best = each;
  }
  if (best == all.pages.end()) return {};
  Block::Pages found = std::move(*best);
  all.pages.erase(best);
  all.bytes -= found.bytes;
  return found;
}

}  // namespace

void Block::reserve(Index count) {
  const Index bytes = count * Index(sizeof(float)) + kLine;
  if (bytes <= pages_.bytes) return;
  give_back();
  if ((pages_ = take_spare(bytes)).data) return;
  pages_.arena.reserve(bytes);
  pages_.data = reinterpret_cast<float*>(pages_.arena.take(bytes));
  pages_.bytes = bytes;
}

void Block::give_back() {
  constexpr std::size_t kMostSpares = 128;  // a search through them stays short
  Pages pages = std::exchange(pages_, {});
  Spares& all = spares();
  const std::unique_lock held(all.lock, std::try_to_lock);
  if (!held || !pages.data || pages.bytes > kSpareBytes) return;
  all.bytes += pages.bytes;
  all.pages.push_back(std::move(pages));
  for (; all.bytes > kSpareBytes || all.pages.size() > kMostSpares; all.pages.pop_front()) {
    all.bytes -= all.pages.front().bytes;
  }
}

}  // namespace leanlstm
