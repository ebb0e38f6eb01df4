#include "graph/fusion.h"

#include <algorithm>

namespace leanlstm {
namespace {

constexpr Index kBlock = 768, kSlots = 6;  // floats, and blocks of them; with their sources they stay in L1
constexpr std::size_t kMostInstructions = 64;

}  // namespace

FusedStep::FusedStep(const Kernels& kernels, Index threads, const Tensor& result, Producer producer)
    : kernels_(kernels), threads_(threads), size_(result.size()), producer_(std::move(producer)) {
  if (producer_) produced_ = result.start;
}

bool FusedStep::makes(Index buffer) const {
  const auto gives = [&](const Instruction& each) { return each.result.address.buffer == buffer; };
  return buffer == produced_.buffer || std::any_of(instructions_.begin(), instructions_.end(), gives);
}

bool FusedStep::takes(const Tensor& a, const Tensor& b) const {
  const auto fits = [&](const Tensor& each) { return !makes(each.start.buffer) || each.is_dense(); };
  return a.size() == size_ && fits(a) && fits(b) && instructions_.size() < kMostInstructions;
}

void FusedStep::add(Elementwise op, const Tensor& a, const Tensor& b, const Tensor& result) {
  instructions_.push_back({op, Runs<2>({&a, &b}), {a.start}, {b.start}, {result.start}});
}

std::vector<Index> FusedStep::keep_in_cache(const std::function<bool(Index)>& is_read_later) {
  std::vector<Index> spared;
  if (instructions_.empty()) return spared;
  // Returns the last instruction that reads it.
  const auto move = [&](Index buffer, Value to) {
    Index last = -1;
    for (Instruction& each : instructions_) {
      for (Value* value : {&each.a, &each.b}) {
        if (value->address.buffer == buffer) *value = to, last = &each - instructions_.data();
      }
    }
    spared.push_back(buffer);
    return last;
  };
  Index busy_until[kSlots] = {};
  for (Index at = 0; at + 1 < Index(instructions_.size()); ++at) {
    Value& result = instructions_[at].result;
    Index* free = std::find_if(busy_until, busy_until + kSlots, [&](Index until) { return until <= at; });
    if (free == busy_until + kSlots || is_read_later(result.address.buffer)) continue;
    result.slot = free - busy_until;
    *free = move(result.address.buffer, result);
  }
  if (producer_ && !is_read_later(produced_.buffer)) {  // the last result then overwrites it, block by block
    move(produced_.buffer, instructions_.back().result);
    produced_ = instructions_.back().result.address;
  }
  return spared;
}

void FusedStep::run(const Frame& frame, Index first, Index end) const {
  alignas(kLine) float scratch[kSlots][kBlock];
  for (; first < end; first += kBlock) {
    for (const Instruction& each : instructions_) {
      const auto at = [&](const Value& value, Index offset) {
        return value.slot == kInMemory ? frame.at<float>(value.address) + offset
                                       : scratch[value.slot] + (offset - first);
      };
      const auto& runs = each.runs;
      const auto apply = [&](Index from, Runs<2>::Offsets offsets, Runs<2>::Offsets apart, Index rows, Index count) {
        kernels_.elementwise(each.op, {at(each.a, offsets[0]), runs.steps[0], apart[0]},
                             {at(each.b, offsets[1]), runs.steps[1], apart[1]}, rows, count, at(each.result, from));
      };
      const bool is_one_run = !first && end == runs.length && end <= kBlock;
      is_one_run ? apply(0, {}, {}, 1, end) : runs.each_grid(first, std::min(end, first + kBlock), apply);
    }
  }
}

void FusedStep::operator()(const Frame& frame) const {
  if (!producer_) {
    const Index work = size_ * instructions_.size();
    return share_out(threads_, size_, work, [&](Index first, Index end, Index) { run(frame, first, end); });
  }
  const auto finish = [&](Index first, Index end) {
    if (frame.streams == 1) return run(frame, first, end);
    for (Index stream = first / size_, start = stream * size_; start < end; ++stream, start += size_) {
      run(frame.only(stream), std::max(first - start, Index{}), std::min(end - start, size_));
    }
  };
  const auto call = [](const void* own, Index first, Index end) { (*static_cast<decltype(&finish)>(own))(first, end); };
  producer_(frame, frame.at<float>(produced_), instructions_.empty() ? Epilogue{} : Epilogue{call, &finish});
}

}  // namespace leanlstm
