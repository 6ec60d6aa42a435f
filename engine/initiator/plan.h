#pragma once

#include <optional>

#include "engine/initiator/route_table.h"

namespace crossdock {

/// Splits a peer's transfers among the links that their routes name. The tickets are confirmed, and the caller holds
/// the peer's lock.
class Planner {
 public:
  Planner(Pairing& pairing, RouteTable& routes, Failover& failover)
      : pairing_(pairing), routes_(routes), failover_(failover) {}

  /// Makes one sub-transfer for each link and kind of local memory. Returns none while a route is being sought or is
  /// down, and throws if there is no route.
  SubTransfers plan_data(PeerTransfer& transfer);

  /// Returns nothing while a route is being sought, and null if the owner must be asked to apply the atomic.
  std::optional<std::shared_ptr<const SubTransfer>> plan_atomic(PeerTransfer& transfer);

 private:
  using Targets = decltype(SubTransfer::targets);
  class Splitter;

  Targets route_tickets(const PeerTransfer& transfer, Place place);
  std::shared_ptr<SubTransfer> make_sub_transfer(PeerTransfer& transfer, Link* link, Place place, Targets targets);
  void fall_back_if_declined(SubTransfer& sub_transfer);
  void await_outage(PeerTransfer& transfer, const TicketRoute& route, const BufferRoute& buffer) const;
  std::optional<Place> place_for_atomic(const PeerTransfer& transfer, const RemoteBuffer& buffer) const;

  Pairing& pairing_;
  RouteTable& routes_;
  Failover& failover_;
};

}  // namespace crossdock
