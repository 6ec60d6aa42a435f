#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock {

/// Whether a notification belongs to one of the layers above. An application that takes all of its own gets none of
/// those, and the two kinds have a quota each.
inline bool is_reserved(std::string_view payload) { return payload.starts_with(std::string_view("\0crossdock.", 11)); }

/// One peer's unread notifications of one kind.
struct Unread {
  std::size_t count = 0;
  std::size_t bytes = 0;
};

/// Notifications that have arrived and not been read. Used under the endpoint's lock.
class Inbox {
 public:
  /// Throws if the peer has too many unread.
  void deliver(const std::shared_ptr<PeerState>& from, std::string_view payload);
  /// Gives the lock up while it waits.
  std::vector<Notification> take(std::unique_lock<std::mutex>& lock, Duration timeout, std::string_view prefix);
  /// Drops them all, and ends every wait.
  void close();
  std::size_t count() const { return shelves_[0].arrivals.size() + shelves_[1].arrivals.size(); }

 private:
  struct Arrival {
    Peer from;
    std::uint64_t number;
  };
  /// By payload, so that a reader's cost doesn't depend on how many it leaves unread.
  using Arrivals = std::multimap<std::string, Arrival, std::less<>>;

  /// The threads that wait for one prefix.
  struct Readers {
    std::condition_variable arrived;
    std::size_t count = 0;
  };

  struct Shelf {
    Arrivals arrivals;
    /// By the length of the prefix, and then by the prefix.
    std::map<std::size_t, std::map<std::string, Readers, std::less<>>> readers;

    bool matches(Arrivals::const_iterator at, std::string_view prefix) const {
      return at != arrivals.end() && at->first.starts_with(prefix);
    }
  };

  void await(std::unique_lock<std::mutex>& lock, Shelf& shelf, Duration timeout, std::string_view prefix) const;

  std::array<Shelf, 2> shelves_;  ///< Indexed by `is_reserved`.
  std::uint64_t arrivals_ = 0;
  bool closed_ = false;
};

}  // namespace crossdock
