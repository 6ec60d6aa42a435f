#pragma once

// The two ends of a connection, each as the other rank knows it: an id for messages, and a ticket that covers no
// memory. The ticket is valid for as long as its end is open.

#include <chrono>
#include <deque>
#include <optional>
#include <string>

#include "bindings/nccl_net/network.h"

namespace crossdock::nccl_net {

/// This rank's end. One thread uses it at a time.
class Mailbox {
 public:
  explicit Mailbox(Endpoint& endpoint);
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  const Handle& handle() const { return handle_; }
  /// Returns the unread messages, the oldest first. The caller removes those that it has dealt with.
  std::deque<Message>& collect();
  /// Revokes the ticket, so that the other rank stops waiting for this one.
  void revoke() noexcept;

 private:
  Endpoint& endpoint_;
  Handle handle_;
  std::deque<Message> unread_;
};

/// The other rank's end. One thread uses it at a time.
class RemoteMailbox {
 public:
  explicit RemoteMailbox(Handle handle);

  const Peer& peer() const { return peer_; }
  std::string encode(Header header, std::string_view body = {}) const;
  /// Messages arrive in the order of these calls.
  Transfer send(const Header& header, std::string_view body = {}) const;

  /// Call this while waiting for a message. Returns an error once the other end is closed, or its process is dead or
  /// silent. A rank that only computes for a long time is none of those, since its engine still answers.
  std::optional<Error> probe();
  /// Call this when a message has come, which is as good as an answer to a probe.
  void on_message();

 private:
  using Clock = std::chrono::steady_clock;

  Endpoint& endpoint_;
  Handle handle_;
  Remote opened_;  ///< The engine shows an open ticket when it dials the peer.
  Peer peer_;
  std::optional<Transfer> probe_;
  Clock::time_point last_heard_ = Clock::now();
};

}  // namespace crossdock::nccl_net
