#pragma once

// Tracks the NIXL agents that have been added, and the notifications on their way to each.

#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include "crossdock/endpoint.h"

namespace crossdock::nixl {

/// NIXL's API gives a notification no handle, so its sender can't see a failure. The engine therefore retries each
/// notification for as long as the receiver lives. If a notification is lost all the same, the next call that names its
/// receiver throws the reason. Every call is thread-safe.
class RemoteAgents {
 public:
  /// `connection_ticket` covers no memory. It only says how to reach the agent.
  void add(const std::string& agent, const Remote& connection_ticket);
  bool has(const std::string& agent) const;
  /// The notifications that are in flight to the agent are still delivered.
  void remove(const std::string& agent);

  /// Throws std::invalid_argument if the agent has not been added. Otherwise throws as `check` does.
  Peer peer(const std::string& agent);
  /// If a notification to the agent has been lost, throws the reason. Each loss is thrown only once.
  void check(const std::string& agent);
  /// Throws as `peer` does, or if too many notifications are in flight. If it throws, nothing has been queued.
  void notify(Endpoint& endpoint, const std::string& agent, const std::string& message);

  /// Forgets removed agents whose notifications have ended, and prints their losses.
  void sweep();
  /// Prints the losses that no call has reported. The endpoint must have closed.
  void close();

 private:
  struct RemoteAgent {
    explicit RemoteAgent(Remote ticket) : connection_ticket(std::move(ticket)) {}

    /// Removes the notifications that have ended, and remembers the first failure.
    void collect();
    void throw_loss();

    Remote connection_ticket;
    std::deque<std::pair<Transfer, std::size_t>> in_flight;  ///< Each notification and its size, oldest first.
    std::size_t in_flight_bytes = 0;
    std::optional<Error> loss;
  };

  RemoteAgent& find_checked(const std::string& agent);
  void mark_removed(const std::string& agent);
  void forget_idle();

  mutable std::mutex mutex_;
  std::map<std::string, RemoteAgent> added_;
  std::multimap<std::string, RemoteAgent> removed_;
};

}  // namespace crossdock::nixl
