#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock {

/// Notifications that have arrived and not been read. Used under the endpoint's lock.
class Inbox {
 public:
  /// Throws if the peer has too many unread.
  void deliver(const std::shared_ptr<PeerState>& from, std::string_view payload);
  /// Gives the lock up while it waits.
  std::vector<Notification> take(std::unique_lock<std::mutex>& lock, Duration patience, std::string_view prefix);
  /// Drops them all, and ends every wait.
  void close();
  std::size_t count() const { return ordinary_.size() + reserved_.size(); }

 private:
  struct Arrival {
    Peer from;
    std::uint64_t number;
  };
  /// By payload, so that a reader's cost doesn't depend on how many it leaves unread.
  using Shelf = std::multimap<std::string, Arrival, std::less<>>;

  Shelf& shelf_for(std::string_view start);

  Shelf ordinary_;
  Shelf reserved_;
  std::uint64_t arrivals_ = 0;
  std::condition_variable arrived_;
  bool closed_ = false;
};

}  // namespace crossdock
