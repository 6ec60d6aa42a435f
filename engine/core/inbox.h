#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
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
  std::size_t count() const { return unread_.size(); }

 private:
  std::deque<Notification> unread_;
  std::condition_variable arrived_;
  bool closed_ = false;
};

}  // namespace crossdock
