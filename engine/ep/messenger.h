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
  /// Sends the messages of the steps that have been staged since the last call.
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
  /// Returns the header of the message at that offset of the relay, unless the message would not fit its area.
  std::optional<MessageHeader> header_at(std::int64_t offset) const;
  void send_tokens(int buffer, u64 flag);
  void send_sums(int buffer, u64 flag);
  void send(int rank, int buffer, u64 flag, Blocks blocks);
  void wake_waiting_stages();

  const BufferLayout& layout_;
  const Shape& shape_;
  ProxyMailbox& mailbox_;
  RelayChannels& channels_;
  char* const relay_;
  MessageQueue::Context context_;
  std::map<int, MessageQueue> queues_;  ///< By rank.
  std::array<u64, kBuffers> last_commands_{};
  /// The last messages did not arrive at once. The sender then stays armed, so that the next need wake nobody.
  bool writes_take_time_ = false;
  bool sender_is_armed_ = false;
  /// On the host, stages sleep on the flags in the relay. These are the flags, each with its value at the last look.
  std::vector<std::pair<u64*, u64>> watched_flags_;
  std::vector<std::vector<std::int64_t>> rows_by_node_;

  std::atomic<std::int64_t> messages_sent_ = 0;
  std::atomic<std::int64_t> bytes_sent_ = 0;
};

}  // namespace crossdock::ep
