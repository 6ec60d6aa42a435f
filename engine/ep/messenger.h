#pragma once

// The part of the proxy that turns the stages' commands into messages to other nodes, and takes in theirs.

#include <map>

#include "engine/ep/message_queue.h"
#include "engine/ep/proxy_stats.h"

namespace crossdock::ep {

/// It exists only if there are several nodes. Only one thread at a time may call a method, but for `add_stats`.
class Messenger {
 public:
  Messenger(Endpoint& endpoint, const Membership& membership, Liveness& liveness, std::shared_ptr<Doorbell> doorbell);

  // These two return whether they found any work.
  /// Sends the messages that the stages have commanded since the last call.
  bool poll_commands();
  /// Raises the flags of the messages that have arrived, and moves this rank's own along.
  bool poll(Instant now);
  /// Returns the descriptors to sleep on. Poll once more before sleeping.
  Doorbell::Descriptors arm();
  /// For a thread other than the one that sleeps: takes the messages as far as they go without waiting. Returns whether
  /// the sleeper must be woken, because its descriptors would not tell it of the rest.
  bool start_messages();

  /// Whether every message has arrived, or need not.
  bool is_idle() const;
  void add_stats(ProxyStats& stats) const;

 private:
  void wake_waiting_stages();

  const device::CommandQueue commands_;
  RelayChannels& channels_;
  MessageQueue::Context context_;
  std::map<int, MessageQueue> queues_;  ///< By rank.
  /// The last messages did not arrive at once. The sender then stays armed, so that the next need wake nobody.
  bool writes_take_time_ = false;
  bool sender_is_armed_ = false;
  /// On the host, stages sleep on the flags in the mailbox. These are the flags, each with its value at the last look.
  std::vector<std::pair<u64*, u64>> watched_flags_;

  std::atomic<std::int64_t> messages_sent_ = 0;
  std::atomic<std::int64_t> bytes_sent_ = 0;
};

}  // namespace crossdock::ep
