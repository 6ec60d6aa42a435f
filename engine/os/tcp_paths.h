#pragma once

// The ways to reach a peer by TCP, when either side listens on several addresses.

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "engine/os/clock.h"
#include "engine/os/socket.h"

namespace crossdock::os {

struct TcpPath {
  std::optional<Address> source;  ///< Without one, the system's routes choose it.
  Address destination;

  Fd dial() const { return destination.dial(source); }
};

/// Hands out the paths to one peer in turn, and remembers those that have failed. Thread-safe.
class TcpPaths {
 public:
  /// If this endpoint listens on several addresses, connections leave only from those. Each address of either side is
  /// then paired with the most similar one of the other's, which is the one on its own network if there is one. Throws
  /// `no_route` if no two addresses are of the same family.
  TcpPaths(std::span<const Address> ours, std::vector<Address> theirs);

  std::size_t size() const { return paths_.size(); }
  const TcpPath& operator[](std::size_t index) const { return paths_[index]; }

  /// All the paths, in the order in which the next connection should try them.
  std::vector<std::size_t> next_order();
  void mark_failed(std::size_t index);
  void mark_connected(std::size_t index);
  /// Whether a refusal on that path means that the peer has ended. It doesn't if only other paths have ever connected.
  bool trusts_refusal(std::size_t index);

 private:
  std::vector<TcpPath> paths_;
  std::mutex mutex_;
  std::vector<Instant> avoided_until_;
  std::set<std::size_t> connected_;
  std::size_t turn_ = 0;
};

/// Makes one connection. It tries the next path as soon as one has failed or is slow, and the first to connect wins.
class PathRace {
 public:
  explicit PathRace(std::shared_ptr<TcpPaths> paths) : paths_(std::move(paths)), order_(paths_->next_order()) {}

  /// Returns the socket once it is connected. Throws once every path has failed, or soon after one has been refused.
  Fd poll();
  Instant began() const { return began_; }

 private:
  struct Attempt {
    std::size_t path;
    Fd socket;
  };

  void on_failure(std::size_t path, const SystemError& error);

  const std::shared_ptr<TcpPaths> paths_;
  const std::vector<std::size_t> order_;
  const Instant began_ = Clock::now();
  std::size_t tried_ = 0;
  std::vector<Attempt> attempts_;
  Instant next_attempt_;
  std::optional<SystemError> failure_;
  Instant give_up_ = kNever;  ///< Set once `failure_` is a refusal that can be trusted.
};

}  // namespace crossdock::os
