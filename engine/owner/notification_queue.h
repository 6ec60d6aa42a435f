#pragma once

#include <array>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/os/clock.h"

namespace crossdock {

/// Whether a notification belongs to one of crossdock's own layers, such as `kv`. An application that takes all of its
/// notifications gets none of those, and each of the two kinds has a quota of its own.
inline bool is_reserved(std::string_view payload) { return payload.starts_with(std::string_view("\0crossdock.", 11)); }

/// The notifications that have arrived and have not been read. Thread-safe, with a leaf lock.
class NotificationQueue {
 public:
  /// Counts one peer's unread notifications. It is a part of that peer, and only the queue touches it.
  class Quota {
    friend class NotificationQueue;

    struct Unread {
      std::size_t count = 0;
      std::size_t bytes = 0;
    };

    std::array<Unread, 2> unread_;  ///< Indexed by `is_reserved`.
  };

  /// Throws if the peer has too many unread notifications.
  void deliver(Peer from, Quota& quota, std::string_view payload);
  /// Takes all that start with the prefix, in order of arrival. It waits up to `timeout` for the first.
  std::vector<Notification> take(Duration timeout, std::string_view prefix);
  /// Drops all notifications, refuses later ones, and ends every wait.
  void close();
  std::size_t count() const;

 private:
  struct Arrival {
    Peer from;
    Quota::Unread* unread;
    std::uint64_t number;
  };

  /// Sorted by payload, so that a reader's cost doesn't depend on how many it leaves unread.
  using Arrivals = std::multimap<std::string, Arrival, std::less<>>;

  /// The threads that wait for one prefix.
  struct Readers {
    std::condition_variable arrived;
    std::size_t count = 0;
  };

  /// The reserved notifications, or the application's.
  struct Queue {
    Arrivals arrivals;
    /// By the length of the prefix, and then by the prefix.
    std::map<std::size_t, std::map<std::string, Readers, std::less<>>> readers;

    bool matches(Arrivals::const_iterator at, std::string_view prefix) const {
      return at != arrivals.end() && at->first.starts_with(prefix);
    }
  };

  void await(std::unique_lock<std::mutex>& lock, Queue& queue, Duration timeout, std::string_view prefix) const;

  mutable std::mutex mutex_;
  std::array<Queue, 2> queues_;  ///< Indexed by `is_reserved`.
  std::uint64_t arrivals_ = 0;
  bool closed_ = false;
};

}  // namespace crossdock
