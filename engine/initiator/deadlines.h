#pragma once

#include <memory>

#include "engine/initiator/route_table.h"
#include "engine/initiator/transfer_index.h"

namespace crossdock {

/// Fails the transfers and calls that wait for a peer which has stopped making progress, and replaces the connections
/// that may be at fault. Used under the peer's lock.
class Deadlines {
 public:
  Deadlines(Pairing& pairing, const ActiveTransfers& active, const OpenTickets& tickets, const RouteTable& routes,
            Failover& failover)
      : pairing_(pairing), active_(active), tickets_(tickets), routes_(routes), failover_(failover) {}

  void check(const Tick& tick);

 private:
  void expire_transfers(Instant cutoff);
  void expire_calls(Instant cutoff);
  void check_connections(Instant now);
  bool waits_for_stray_writes(const PeerTransfer& transfer) const;
  Instant last_progress(const PeerTransfer& transfer) const;
  Error no_progress() const;

  Pairing& pairing_;
  const ActiveTransfers& active_;
  const OpenTickets& tickets_;
  const RouteTable& routes_;
  Failover& failover_;
  std::weak_ptr<os::Task> silence_check_;
};

}  // namespace crossdock
