#include "engine/ep/messenger.h"

#include <algorithm>
#include <utility>

#include "engine/os/system.h"

namespace crossdock::ep {

Messenger::Messenger(Endpoint& endpoint, const Membership& membership, Liveness& liveness,
                     std::shared_ptr<Doorbell> doorbell)
    : commands_(membership.command_queue()),
      channels_(*membership.channels),
      context_{endpoint, membership, liveness, std::move(doorbell)} {
  const bool stages_sleep = !membership.arena->place().on_gpu();
  for (int rank = 0; rank < membership.layout->shape().ranks; ++rank) {
    if (!membership.peer(rank).target) continue;
    queues_.try_emplace(rank, context_, rank);
    for (int chunk = 0; chunk < kBuffers * kMaxChunks && stages_sleep; ++chunk)
      watched_flags_.emplace_back(&membership.own_mailbox().arrived[chunk * kMaxRanks + rank], 0);
  }
}

bool Messenger::poll_commands() {
  bool any = false;
  for (device::Command command; device::pop(commands_, command); any = true) {
    if (context_.liveness.is_lost(command.peer)) continue;
    bytes_sent_ += static_cast<std::int64_t>(command.nbytes);
    ++messages_sent_;
    queues_.at(command.peer).send(command);
  }
  return any;
}

bool Messenger::poll(Instant now) {
  if (channels_.receives_by_nic) {
    channels_.receiver.poll({});
    wake_waiting_stages();
  }
  std::array<Channel::Completion, 16> completions;
  const std::size_t count = channels_.sender.poll(completions);
  for (const Channel::Completion& completion : std::span(completions).first(count))
    queues_.at(MessageQueue::rank_of(completion)).on_completion(completion);
  // A queue must see all of its completions before it takes their absence for a stall.
  if (count == completions.size()) return true;
  bool any = count > 0;
  for (auto& [rank, queue] : queues_) any |= queue.progress(now);
  return any;
}

void Messenger::wake_waiting_stages() {
  for (auto& [flag, seen] : watched_flags_) {
    const u64 value = std::atomic_ref(*flag).load();
    if (std::exchange(seen, value) != value) os::futex_wake(flag);
  }
}

Doorbell::Descriptors Messenger::arm() {
  sender_is_armed_ = writes_take_time_ ||
                     std::ranges::any_of(queues_, [](const auto& one) { return one.second.has_writes_in_flight(); });
  return {sender_is_armed_ ? channels_.sender.arm() : -1, channels_.receives_by_nic ? channels_.receiver.arm() : -1};
}

bool Messenger::start_messages() {
  while (poll(Clock::now())) continue;
  writes_take_time_ = !is_idle();
  return writes_take_time_ && !sender_is_armed_;
}

bool Messenger::is_idle() const {
  return std::ranges::all_of(queues_, [](const auto& one) { return one.second.is_idle(); });
}

void Messenger::add_stats(ProxyStats& stats) const {
  stats.messages = messages_sent_;
  stats.bytes = bytes_sent_;
  stats.nic_targets = context_.nic_targets;
  stats.failovers = context_.failovers;
}

}  // namespace crossdock::ep
