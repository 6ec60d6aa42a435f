#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "crossdock/endpoint.h"

namespace crossdock::nixl {

/// The agents that have been added, and the notifications on their way to each. Every call is thread-safe.
///
/// NIXL gives a notification no handle. So one is kept for as long as its agent lives, and if it is lost all the same,
/// the next call that names the agent throws the reason.
class Contacts {
 public:
  /// `introduction` is the agent's ticket for notifications.
  void add(const std::string& agent, const Remote& introduction);
  bool has(const std::string& agent) const;
  /// Its notifications are still delivered.
  void remove(const std::string& agent);

  /// Throws std::invalid_argument if the agent has not been added, and the reason for a loss once.
  Peer peer(const std::string& agent);
  /// Throws the reason for a loss once.
  void check(const std::string& agent);
  /// Throws as `peer` does, or if too much is undelivered. It has then queued nothing.
  void notify(Endpoint& endpoint, const std::string& agent, const std::string& message);

  /// Forgets removed agents whose notifications have ended, and prints their losses.
  void sweep();
  /// Once the endpoint has closed: prints the losses that no call has reported.
  void close();

 private:
  struct Contact {
    explicit Contact(Remote ticket) : introduction(std::move(ticket)) {}

    void collect();
    void throw_loss();

    Remote introduction;
    std::deque<std::pair<Transfer, std::size_t>> sending;  ///< With their lengths, oldest first.
    std::size_t sending_bytes = 0;
    std::optional<Error> loss;
  };

  Contact& checked(const std::string& agent);
  void retire(const std::string& agent);
  void forget_idle();

  mutable std::mutex mutex_;
  std::map<std::string, Contact> added_;
  std::multimap<std::string, Contact> removed_;
};

}  // namespace crossdock::nixl
