#pragma once

#include <functional>
#include <memory>

#include "engine/control/local_endpoint.h"
#include "engine/memory/region.h"

namespace crossdock {

/// Decides which memory a peer may touch directly, and how much of it a NIC key covers. Used under the export table's
/// lock, which also guards the key ranges.
class Lending {
 public:
  /// `on_dropped` is told of each buffer that a holder has heard of, once it has gone. It may run under any lock.
  Lending(LocalEndpoint& endpoint, std::function<void(BufferId)> on_dropped)
      : endpoint_(endpoint), on_dropped_(std::move(on_dropped)) {}

  /// Whether the peer may reach memory with NIC keys, because no backend that it prefers would take everything.
  bool shares_keys_with(const PeerInfo& peer) const;
  /// Whether the peer may map the buffer though it isn't local.
  bool maps_remotely(const Buffer& buffer, const PeerInfo& peer) const;

  /// For a region that the user has registered, so that tickets for any part of it share its keys.
  static void add_key_range(RegionState& region);

  /// The buffer that a peer is told of and given keys to, for a ticket with that access. It covers no more than the
  /// user registered, and allows no write that the ticket forbids.
  std::shared_ptr<const Buffer> buffer_for_keys(RegionState& region, Access access, const PeerInfo& peer);

 private:
  std::shared_ptr<const Buffer> make_part(const Buffer& whole, const KeyRange& range, bool peers_read_only);

  LocalEndpoint& endpoint_;
  std::function<void(BufferId)> on_dropped_;
};

}  // namespace crossdock
