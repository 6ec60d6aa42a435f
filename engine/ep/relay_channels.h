#pragma once

// The channels by which a rank's relay is joined to those of other nodes.

#include "crossdock/endpoint.h"
#include "engine/ep/protocol/shared_memory.h"

namespace crossdock::ep {

/// The counters are the mailboxes' `arrived` flags.
///
/// There are two channels, because an owner whose peers don't use a NIC is woken by a timer whenever it sleeps on its
/// channel. Such an owner has nothing to poll, so the proxy leaves `receiver` alone unless `receives_by_nic`.
struct RelayChannels {
  RelayChannels(Endpoint& endpoint, const Region& relay, const Region& mailbox);

  /// Adds a peer's relay as a target of `sender`. It blocks.
  Channel::TargetId connect(const Remote& relay, const Remote& mailbox);
  bool is_by_nic(Channel::TargetId target) const { return sender.path(target) == "nic"; }

  Channel sender;
  Channel receiver;
  const Channel::SourceId source;  ///< This rank's relay.
  bool receives_by_nic = false;
};

}  // namespace crossdock::ep
