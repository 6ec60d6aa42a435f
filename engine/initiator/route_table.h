#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>

#include "engine/initiator/failover.h"
#include "engine/initiator/open_tickets.h"

namespace crossdock {

/// Chooses the route for each pair of memories, one here and one at a peer. Used under the peer's lock.
///
/// It goes down the ranking of backends, and takes the first that can join the two. A backend that maps memory or uses
/// keys must prove that by importing the buffer, which takes a call to the owner. Suspended transfers are resumed once
/// the route is settled.
class RouteTable {
 public:
  RouteTable(Pairing& pairing, TransferDriver& driver, OpenTickets& tickets, Failover& failover, CounterShard& counters)
      : pairing_(pairing), driver_(driver), tickets_(tickets), failover_(failover), counters_(counters) {}

  /// The best route to a confirmed ticket that uses none of the avoided backends. Null until it is settled.
  std::shared_ptr<const TicketRoute> route(const std::shared_ptr<RemoteState>& remote, Place local, BackendSet avoided);
  /// As `route`, but null unless that is known already.
  static const std::shared_ptr<const TicketRoute>* known_route(const RemoteState& remote, Place local,
                                                               BackendSet avoided);

  /// The owner has freed the buffer.
  void forget(BufferId buffer);
  /// A session has ended, so news of freed buffers may have been lost. Each must be imported again.
  void clear();

  /// When this side last finished importing a buffer; kNever while it is importing one.
  Instant last_import() const { return last_import_; }
  std::size_t import_count() const;

  /// For each transport: where it was chosen, or why not.
  std::string explain() const;

 private:
  /// The buffer, whether it may be written, the memory here, and the rank from which the probe began.
  using RouteKey = std::tuple<BufferId, bool, Place, std::size_t>;
  struct RouteProbe;

  /// Adds the buffers' routes that are settled, in order. Returns whether the route has them all.
  bool extend(const std::shared_ptr<RemoteState>& remote, TicketRoute& route);
  std::shared_ptr<const TicketRoute> complete(RemoteState& remote, TicketRoute route);
  std::shared_ptr<BufferRoute> buffer_route(const RemoteState& remote, std::uint32_t index, Place local,
                                            std::size_t first_rank);

  /// Goes down the ranking as far as it can without the owner. Returns whether that settled the route.
  bool settle_locally(RouteProbe& probe);
  void request_handle();
  void on_handle(const std::shared_ptr<RouteProbe>& probe, const RpcReply& reply);
  void on_import(RouteProbe& probe, std::optional<Route> route, const std::string& failure);
  void reject(RouteProbe& probe, const std::string& reason, bool tried);
  void settle(RouteProbe& probe, Route route);
  void finish_probe();

  const BackendList& backends() const { return pairing_.endpoint().backends(); }
  os::Executor& blocking_pool() const { return pairing_.peer().context().blocking_pool; }

  Pairing& pairing_;
  TransferDriver& driver_;
  OpenTickets& tickets_;
  Failover& failover_;
  CounterShard& counters_;

  std::map<RouteKey, std::shared_ptr<BufferRoute>> routes_;
  /// Only the first is under way, which bounds the descriptors in flight.
  std::deque<std::shared_ptr<RouteProbe>> probes_;
  Instant last_import_;
  std::map<std::string_view, std::set<std::string>> decisions_;  ///< By transport, for `explain`.
};

}  // namespace crossdock
