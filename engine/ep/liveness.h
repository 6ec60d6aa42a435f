#pragma once

// The part of the proxy that checks that peers are alive, and tells them about this rank's failure or departure.

#include <atomic>
#include <list>
#include <mutex>

#include "engine/ep/doorbell.h"
#include "engine/ep/membership.h"

namespace crossdock::ep {

/// It changes the peers' mailboxes with ordinary atomics. Only the proxy's thread may call a method, unless the method
/// says otherwise.
class Liveness {
 public:
  Liveness(Endpoint& endpoint, const Membership& membership, std::shared_ptr<Doorbell> doorbell);
  ~Liveness();

  /// Takes the results of the atomics that have ended. Returns whether there were any.
  bool poll();
  /// Tells the peers of a failure of this rank's, and of the ranks that it has masked.
  void publish_failures();
  /// Reads the peers' heartbeats, and sends some if this rank is stuck. It isn't if it `has_stepped` since the last
  /// call.
  void check(Instant now, bool has_stepped);
  Instant next_check() const { return next_check_; }
  /// Tells the peers that this rank has gone.
  void announce_departure();
  /// Whether a peer that isn't lost has yet to hear of this rank's failure or departure.
  bool has_news_in_flight() const;

  // Any thread may call these.
  /// Records that a transfer to the rank has failed for good.
  void mark_gone(int rank, const Error& why);
  /// Whether the rank has gone, timed out or been masked, so that nothing more need reach it. That never changes back.
  bool is_lost(int rank) const;
  /// What went wrong with the transfers to that rank, or an empty string.
  std::string transfer_error(int rank) const;
  /// How many heartbeats and replies to them this rank has sent.
  std::int64_t heartbeats_sent() const { return heartbeats_sent_; }

 private:
  struct InflightAtomic {
    Transfer transfer;
    int rank;
    bool is_heartbeat = false;
  };
  /// What has been heard from one rank.
  struct Heard {
    u64 heartbeats = 0;
    u64 heartbeat_replies = 0;
    /// The heartbeats sent to the rank since its last sign of life. This is a count instead of a time, so that no rank
    /// looks silent merely because this process was stopped.
    std::int64_t unanswered = 0;
    std::optional<Transfer> last_reply;  ///< This rank's latest reply to that rank's heartbeats.
  };

  void track(InflightAtomic inflight);
  /// Updates whether the rank is silent. Returns whether it has sent a heartbeat since the last call.
  bool read_heartbeats(int rank);
  /// Fails this rank's next slow wait.
  void on_masked_by(int rank);
  /// Whether the rank is another one, and has not gone.
  bool can_notify(int rank) const;
  /// A word of that rank's mailbox, by its byte offset.
  RemoteSpan mailbox_word(int rank, std::size_t offset) const;
  /// Adds 1 to this rank's word in an array of that rank's mailbox.
  Transfer increment(int rank, std::size_t array_offset);

  Endpoint& endpoint_;
  const Membership& membership_;
  const Shape& shape_;
  ProxyMailbox& mailbox_;
  const std::shared_ptr<Doorbell> doorbell_;
  const Duration interval_;

  std::list<InflightAtomic> inflight_;
  std::vector<Heard> heard_;
  bool failure_published_ = false;
  u64 last_slow_wait_time_ = 0;
  Instant next_check_;

  std::atomic<std::int64_t> heartbeats_sent_ = 0;
  mutable std::mutex mutex_;  ///< Guards `transfer_errors_`.
  std::vector<std::string> transfer_errors_;
};

}  // namespace crossdock::ep
