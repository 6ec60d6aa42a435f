#include "engine/device_api/put_queue.h"

#include <algorithm>

#include "crossdock/limits.h"

namespace crossdock::device_api {
namespace {

using Result = Channel::PostResult;

// These many batches may be moving bytes at once, and these many may be unfinished.
constexpr std::ptrdiff_t kMostMovingBatches = 4;
constexpr std::size_t kMostBatches = 64;
// A signal waits for the whole of its batch, so a batch stops growing here.
constexpr std::uint64_t kBatchBytes = 16 << 20;
constexpr std::size_t kBatchPuts = 4096;
// The blocks of a kernel tend to end together. Their puts are one burst until there is such a gap, or it is this old.
constexpr Duration kBurstGap = 15us;
constexpr Duration kLongestBurst = 200us;

/// Sorts the items, and then drops each one that `absorb` has added to the one before it.
template <class Item, class Key, class Absorb>
void sort_and_merge(std::vector<Item>& items, Key key, const Absorb& absorb) {
  std::ranges::sort(items, {}, key);
  std::size_t kept = 0;
  for (const Item& item : items) {
    if (kept == 0 || !absorb(items[kept - 1], item)) items[kept++] = item;
  }
  items.resize(kept);
}

}  // namespace

void PutQueue::cut_batch() {
  Batch& batch = batches_.emplace_back(Batch{.id = next_batch_++, .first_number = waiting_.front().number});
  for (std::uint64_t nbytes = 0; !waiting_.empty() && nbytes < kBatchBytes && batch.puts < kBatchPuts; ++batch.puts) {
    const device::Command& command = waiting_.front().command;
    if (command.nbytes > 0) batch.blocks.push_back({command.source_offset, command.target_offset, command.nbytes});
    if (command.add > 0) batch.signals.push_back({command.signal, static_cast<std::uint32_t>(command.add)});
    nbytes += command.nbytes;
    waiting_.pop_front();
  }
  sort_and_merge(batch.blocks, &Channel::Block::target_offset, [](Channel::Block& last, const Channel::Block& next) {
    const bool adjacent = last.source_offset + last.nbytes == next.source_offset &&
                          last.target_offset + last.nbytes == next.target_offset;
    if (adjacent) last.nbytes += next.nbytes;
    return adjacent;
  });
  sort_and_merge(batch.signals, &Signal::counter, [](Signal& last, const Signal& next) {
    const bool fits = last.counter == next.counter && last.add + next.add <= limits::kChannelAdd;
    if (fits) last.add += next.add;
    return fits;
  });
}

// The first few puts of a burst would otherwise take all the batches, and the rest wait for a round trip.
bool PutQueue::is_batch_due(Instant now) const {
  if (waiting_.empty() || batches_.size() == kMostBatches) return false;
  const std::ptrdiff_t moving = std::ranges::count(batches_, false, &Batch::has_arrived);
  const bool burst_is_over = now - waiting_.back().since >= kBurstGap || now - waiting_.front().since >= kLongestBurst;
  return moving == 0 || (moving < kMostMovingBatches && burst_is_over);
}

bool PutQueue::post(Channel& channel, Instant now) {
  while (is_batch_due(now)) cut_batch();
  bool all_have_arrived = true;
  for (Batch& batch : batches_) {
    Result result = post_bytes(channel, batch);
    all_have_arrived = all_have_arrived && batch.has_arrived();
    if (all_have_arrived) result = post_signals(channel, batch);
    if (result != Result::ok) return result == Result::queue_full;
  }
  return true;
}

Result PutQueue::post_bytes(Channel& channel, Batch& batch) const {
  while (batch.posted_blocks < batch.blocks.size()) {
    const std::size_t count = std::min(max_blocks_, batch.blocks.size() - batch.posted_blocks);
    const auto blocks = std::span(batch.blocks).subspan(batch.posted_blocks, count);
    const Result result = post_one(channel, batch, {.source = source_, .blocks = blocks});
    if (result != Result::ok) return result;
    batch.posted_blocks += count;
  }
  return Result::ok;
}

Result PutQueue::post_signals(Channel& channel, Batch& batch) const {
  for (; batch.posted_signals < batch.signals.size(); ++batch.posted_signals) {
    const Signal& signal = batch.signals[batch.posted_signals];
    const Result result = post_one(channel, batch, {.counter = signal.counter, .add = signal.add});
    if (result != Result::ok) return result;
  }
  return Result::ok;
}

Result PutQueue::post_one(Channel& channel, Batch& batch, Channel::Write write) const {
  write.target = target_;
  write.user_data = std::uint64_t{peer_} << 32 | batch.id;
  const Result result = channel.post(write);
  if (result == Result::ok) ++batch.in_flight;
  return result;
}

std::size_t PutQueue::complete(const Channel::Completion& completion) {
  --batches_.at(static_cast<std::uint32_t>(completion.user_data) - batches_.front().id).in_flight;
  std::size_t finished = 0;
  for (; !batches_.empty() && batches_.front().is_finished(); batches_.pop_front()) finished += batches_.front().puts;
  return finished;
}

std::optional<std::uint64_t> PutQueue::oldest() const {
  if (!batches_.empty()) return batches_.front().first_number;
  return waiting_.empty() ? std::nullopt : std::optional(waiting_.front().number);
}

}  // namespace crossdock::device_api
