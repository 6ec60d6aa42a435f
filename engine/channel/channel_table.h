#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/channel/channel_state.h"

namespace crossdock {

/// An endpoint's channels. Thread-safe. All but `add` take the channels' locks, so their caller holds no lock.
class ChannelTable {
 public:
  /// Throws std::invalid_argument if the endpoint is closed.
  void add(const std::shared_ptr<ChannelState>& channel);

  /// Returns the channel that has all of these bytes among its counters, or with `any_byte`, one of them. Null if none.
  std::shared_ptr<ChannelState> counting(std::uint64_t address, std::uint64_t nbytes, bool any_byte = false) const;

  // These return once no channel's write can touch the memory in question.
  void on_region_closed(const RegionState& region) const;
  void on_remote_closed(const RemoteState& remote) const;
  void close_all() const;

 private:
  std::vector<std::shared_ptr<ChannelState>> all() const;

  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<ChannelState>> channels_;
};

}  // namespace crossdock
