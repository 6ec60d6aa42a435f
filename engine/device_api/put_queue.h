#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "crossdock/channel.h"
#include "crossdock/command_queue.h"
#include "engine/os/clock.h"

namespace crossdock::device_api {

/// The puts to one peer, on their way through a Channel. Used by the proxy's thread only.
///
/// Puts leave in batches, in which adjacent puts merge. While a few batches are in flight the next one grows, so the
/// writes get longer when the link is busy. A channel's writes are not ordered, so a batch's signals are posted only
/// once its bytes, and those of all earlier batches, have arrived.
class PutQueue {
 public:
  /// Each write has at most `max_blocks` blocks. The upper half of its `user_data` is `peer`.
  PutQueue(std::uint32_t peer, Channel::SourceId source, Channel::TargetId target, std::size_t max_blocks)
      : peer_(peer), source_(source), target_(target), max_blocks_(max_blocks) {}

  static std::uint32_t peer_of(const Channel::Completion& completion) {
    return static_cast<std::uint32_t>(completion.user_data >> 32);
  }

  /// `number` is the command's place among those of all peers. The command has been checked.
  void add(std::uint64_t number, const device::Command& command, Instant now) {
    waiting_.push_back({number, command, now});
  }
  /// Posts what may be posted now. Returns false if the channel has refused a write for good.
  bool post(Channel& channel, Instant now);
  /// Takes the completion of a write that has succeeded. Returns how many puts that has finished.
  std::size_t complete(const Channel::Completion& completion);
  /// The number of the oldest put that has not finished.
  std::optional<std::uint64_t> oldest() const;

 private:
  struct Waiting {
    std::uint64_t number;
    device::Command command;
    Instant since;
  };
  struct Signal {
    std::uint32_t counter;
    std::uint32_t add;
  };
  struct Batch {
    bool has_arrived() const { return posted_blocks == blocks.size() && (in_flight == 0 || posted_signals > 0); }
    bool is_finished() const { return has_arrived() && posted_signals == signals.size() && in_flight == 0; }

    std::uint32_t id = 0;
    std::uint64_t first_number = 0;
    std::size_t puts = 0;
    std::vector<Channel::Block> blocks;
    std::vector<Signal> signals;
    std::size_t posted_blocks = 0;
    std::size_t posted_signals = 0;
    std::size_t in_flight = 0;  ///< The writes carry bytes until the first signal is posted, and then only signals.
  };

  bool is_batch_due(Instant now) const;
  void cut_batch();
  Channel::PostResult post_bytes(Channel& channel, Batch& batch) const;
  Channel::PostResult post_signals(Channel& channel, Batch& batch) const;
  Channel::PostResult post_one(Channel& channel, Batch& batch, Channel::Write write) const;

  const std::uint32_t peer_;
  const Channel::SourceId source_;
  const Channel::TargetId target_;
  const std::size_t max_blocks_;
  std::deque<Waiting> waiting_;
  std::deque<Batch> batches_;
  std::uint32_t next_batch_ = 0;
};

}  // namespace crossdock::device_api
