#pragma once

// The channels by which a rank's relay is joined to those of other nodes.

#include "crossdock/endpoint.h"
#include "engine/ep/protocol/shared_memory.h"

namespace crossdock::ep {

/// The counters are the relays' ready flags.
///
/// There are two channels, because an owner whose peers don't use a NIC is woken by a timer whenever it sleeps on its
/// channel. Such an owner has nothing to poll, so the proxy leaves `receiver` alone unless `receives_by_nic`.
struct RelayChannels {
  RelayChannels(Endpoint& endpoint, const Region& relay, const Shape& shape);

  /// The index, among the counters of any relay, of the flag which that rank raises for that buffer.
  static std::uint32_t counter_of(int sender, int buffer) {
    return static_cast<std::uint32_t>(buffer * kMaxRanks + sender);
  }

  /// Adds a peer's relay as a target of `sender`. It blocks.
  Channel::TargetId connect(const Remote& relay);
  bool is_by_nic(Channel::TargetId target) const { return sender.path(target) == "nic"; }

  const std::uint32_t max_blocks;
  Channel sender;
  Channel receiver;
  const Channel::SourceId source;  ///< This rank's relay.
  bool receives_by_nic = false;
};

}  // namespace crossdock::ep
