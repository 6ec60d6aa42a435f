#pragma once

// Delivers this rank's messages to one other rank, and raises the flag of each exactly once.

#include <deque>

#include "engine/ep/reconnector.h"

namespace crossdock::ep {

/// A message and its flag are normally one counted write.
///
/// A channel never retries, and a write that has failed may have raised its flag or not. So when the target fails, the
/// queue reads the flag of each message that it had posted. It sends again only those whose flag is still down, as
/// ordinary transfers, which fail over. That read waits until no failed write can land or count any more. Later
/// messages go as ordinary transfers too, until the Reconnector has a new target.
///
/// Only one thread at a time may use the queues of a rank.
class MessageQueue {
 public:
  /// What all the queues of a rank share.
  struct Context {
    Endpoint& endpoint;
    const Membership& membership;
    Liveness& liveness;
    std::shared_ptr<Doorbell> doorbell;
    Reconnector reconnector{membership, liveness};

    // Any thread may read these.
    std::atomic<std::int64_t> nic_targets = 0;  ///< How many queues have a target over a NIC now.
    std::atomic<std::int64_t> failovers = 0;    ///< How often a queue has given up its target.
  };

  MessageQueue(Context& context, int rank);
  ~MessageQueue();
  MessageQueue(const MessageQueue&) = delete;
  MessageQueue& operator=(const MessageQueue&) = delete;

  /// The rank of the queue that has posted the write.
  static int rank_of(const Channel::Completion& completion) {
    return static_cast<int>(completion.user_data % kMaxRanks);
  }

  /// Queues a message from this rank's relay to the other's, and starts it if it can.
  void send(const device::Command& command);
  void on_completion(const Channel::Completion& completion);
  /// Returns whether it found any work.
  bool progress(Instant now);

  /// Whether every message has arrived, or need not.
  bool is_idle() const { return messages_.empty() || context_.liveness.is_lost(rank_); }
  bool has_writes_in_flight() const { return in_flight_ > 0; }

 private:
  struct Message {
    std::uint32_t counter;
    u64 flag;
    u64 to_add;  ///< What has yet to be sent to the flag.
    Channel::Block block;
    bool is_sent = false;  ///< Its bytes are on their way, or have arrived.
    int in_flight = 0;     ///< Writes of the channel.
    bool was_posted = false;
    bool in_doubt = false;  ///< The target has failed since the message was posted, so its flag must be read.

    bool has_arrived() const { return to_add == 0 && in_flight == 0 && !in_doubt; }
  };

  void use_target(Channel::TargetId target);
  void give_up_target(const Error& why);
  /// Posts a message's next write, if one is due. Returns false if the target takes no more writes for now.
  bool post(Message& message, u64 number);
  /// Takes the first message one step further, without the channel. Returns whether it could.
  bool send_by_transfers();
  Transfer start_transfer_for(const Message& message) const;

  Context& context_;
  RelayChannels& channels_;
  const Shape& shape_;
  const int rank_;

  std::optional<Channel::TargetId> target_;
  bool is_by_nic_ = false;
  std::deque<Message> messages_;
  u64 first_number_ = 0;  ///< The number of the first message, counting all that were ever queued.
  std::array<u64, kBuffers * kMaxChunks> flags_{};  ///< What this rank's flags will be once every message has arrived.
  int in_flight_ = 0;
  Instant quiet_since_ = kNever;  ///< Since when the writes in flight have had no completion.
  std::optional<Transfer> transfer_;
  std::string warning_;  ///< Logged once the rank has proved to be alive, so that its death isn't blamed on a link.
};

}  // namespace crossdock::ep
