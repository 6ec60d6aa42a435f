#pragma once

// The CPU thread that does for the stages what a kernel cannot: it calls the endpoint.

#include <array>
#include <atomic>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "engine/ep/membership.h"
#include "engine/os/clock.h"

namespace crossdock::ep {

/// The proxy turns the stages' commands into writes to other nodes, checks that peers are alive, and tells them about
/// failures. It touches only host memory and never calls CUDA, so it runs even while a kernel occupies the whole GPU.
class Proxy {
 public:
  Proxy(Endpoint& endpoint, const Membership& membership);
  /// Unless `finish` has been called, this drops unsent messages, and tries only briefly to tell the peers.
  ~Proxy();

  /// Sends what the stages have commanded so far, tells the peers that this rank has left, and ends the thread.
  void finish(const Poll& poll);

  std::int64_t messages_sent() const { return messages_sent_; }
  /// What went wrong with the transfers to that rank, or an empty string.
  std::string transfer_error(int rank) const;

 private:
  struct InflightTransfer {
    Transfer transfer;
    int rank;
    // For the write of a message: the ready flag to raise once the write has completed.
    int buffer = -1;
    u64 flag = 0;
    bool is_heartbeat = false;
  };
  /// What has been heard from one rank.
  struct Liveness {
    u64 heartbeats = 0;
    u64 heartbeat_replies = 0;
    /// The heartbeats sent to the rank since its last sign of life. This is a count instead of a time, so that no rank
    /// looks silent merely because this process was stopped.
    std::int64_t unanswered = 0;
    std::optional<Transfer> last_reply;  ///< This rank's latest reply to that rank's heartbeats.
  };
  class Doorbell;

  void run();
  // These two return whether they found any work.
  bool poll_commands();
  bool poll_completions();

  void send_tokens(int buffer, u64 flag);
  void send_sums(int buffer, u64 flag);
  /// Writes the first `head_bytes` and the listed rows of a message, from this rank's relay to another's.
  void send_message(int rank, std::int64_t from, std::int64_t to, std::int64_t head_bytes,
                    const std::vector<std::int64_t>& rows, int buffer, u64 flag);
  void track(InflightTransfer inflight);

  void check_liveness(Instant now);
  /// Updates whether the rank is silent. Returns whether it has sent a heartbeat since the last call.
  bool read_heartbeats(int rank);
  void publish_failures();
  /// Tells every peer that this rank has gone.
  void announce_departure();
  /// Waits briefly for the transfers in flight, so that the peers do hear of the departure.
  void drain();
  void mark_gone(int rank, const Error& why);
  /// Whether the rank is another one, and has not gone.
  bool can_notify(int rank) const;
  /// Whether the rank has gone, timed out or been masked, so that nothing more need reach it.
  bool is_lost(int rank) const;

  /// A word of that rank's mailbox, by its byte offset.
  RemoteSpan mailbox_word(int rank, std::size_t offset) const;
  /// Adds 1 to this rank's word in an array of that rank's mailbox.
  Transfer increment(int rank, std::size_t array_offset);
  const Membership::PeerMemory& peer(int rank) const { return membership_.peers[static_cast<std::size_t>(rank)]; }

  Endpoint& endpoint_;
  const Membership& membership_;
  const BufferLayout& layout_;
  const Shape& shape_;
  ProxyMailbox& mailbox_;
  char* const relay_;
  const std::shared_ptr<Doorbell> doorbell_;

  // Only the proxy's thread uses these while it runs.
  std::list<InflightTransfer> inflight_;
  std::array<u64, kBuffers> last_commands_{};
  std::vector<std::array<u64, kBuffers>> raised_flags_;  ///< The values of this rank's flags in each rank's relay.
  bool failure_published_ = false;
  u64 last_slow_wait_time_ = 0;
  const Duration liveness_interval_;
  Instant next_liveness_check_;
  std::vector<Liveness> liveness_;

  std::atomic<std::int64_t> messages_sent_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> aborting_ = false;
  std::promise<void> ended_;
  mutable std::mutex mutex_;  ///< Guards `transfer_errors_`.
  std::vector<std::string> transfer_errors_;
  std::thread thread_;
};

}  // namespace crossdock::ep
