#include "engine/channel/channel_table.h"

namespace crossdock {

void ChannelTable::add(const std::shared_ptr<ChannelState>& channel) {
  const std::scoped_lock lock(mutex_);
  channel->endpoint().require_open();
  std::erase_if(channels_, [](const auto& other) { return other.expired(); });
  channels_.push_back(channel);
}

std::vector<std::shared_ptr<ChannelState>> ChannelTable::all() const {
  std::vector<std::shared_ptr<ChannelState>> alive;
  const std::scoped_lock lock(mutex_);
  for (const auto& weak : channels_) {
    if (auto channel = weak.lock()) alive.push_back(std::move(channel));
  }
  return alive;
}

std::shared_ptr<ChannelState> ChannelTable::counting(std::uint64_t address, std::uint64_t nbytes, bool any_byte) const {
  for (const auto& channel : all()) {
    if (channel->counter_bytes_in(address, nbytes) >= (any_byte ? 1 : nbytes)) return channel;
  }
  return nullptr;
}

void ChannelTable::on_region_closed(const RegionState& region) const {
  for (const auto& channel : all()) channel->on_region_closed(region);
}

void ChannelTable::on_remote_closed(const RemoteState& remote) const {
  for (const auto& channel : all()) channel->on_remote_closed(remote);
}

void ChannelTable::close_all() const {
  for (const auto& channel : all()) channel->close({Fault::cancelled, "the endpoint was closed"}, owner_gone());
}

}  // namespace crossdock
