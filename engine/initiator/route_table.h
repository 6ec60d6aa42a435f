#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/control/peer_state.h"

namespace crossdock {

/// The holder's side of tickets: opens them, and chooses a route for each pair of memories. Used under the endpoint's
/// lock. What can't be answered at once is asked of the owner, and the peer's transfers are stirred when it is known.
class Router {
 public:
  explicit Router(Core& core) : core_(core) {}

  std::shared_ptr<RemoteState> open(Ticket ticket);
  /// Whether the owner has confirmed the ticket. Throws if it has refused.
  bool confirm(const std::shared_ptr<RemoteState>& holding);
  /// Of a confirmed ticket: the best routes on the other backends. Null until every route is settled.
  std::shared_ptr<const Routing> routing(const std::shared_ptr<RemoteState>& holding, Place local, BackendSet avoided);
  /// The peer's link of that backend, made if need be.
  static PeerLink& link(PeerState& peer, Backend& backend, bool by_rails);

  /// The tickets to show in a handshake: one, or many once the owner has refused some.
  static std::vector<Credential> introductions(PeerState& peer);
  /// The owner has refused the ticket.
  void deny(PeerState& peer, TicketId ticket, const Error& error);
  /// Stops direct copies through the ticket. The result says whether the last has ended.
  std::function<bool()> drain(PeerState& peer, TicketId ticket, const Error& why);
  void forget(PeerState& peer, BufferId buffer);
  void drop_grants(PeerState& peer);

  void require_common_transport(const PeerInfo& peer) const;
  std::string explain(const PeerState& peer) const;

 private:
  void on_grant(RemoteState& holding, const std::shared_ptr<InflightCount>& claim, const Answer& answer);
  /// Adds the choices that are settled, in order. Returns whether it has them all.
  bool extend(const std::shared_ptr<RemoteState>& holding, Routing& draft);
  std::shared_ptr<const Routing> assemble(RemoteState& holding, Routing routing);
  std::shared_ptr<Choice> choose(const std::shared_ptr<RemoteState>& holding, std::uint32_t index, Place local,
                                 std::size_t first_rank);
  bool narrow(PeerState& peer, Search& search);
  void ask_for_offer(PeerState& peer);
  void on_offer(PeerState& peer, const std::shared_ptr<Search>& search, const Answer& answer);
  void on_attempt(PeerState& peer, const std::shared_ptr<Search>& search, std::optional<Route> route,
                  const std::string& failure);
  void reject(PeerState& peer, Search& search, const std::string& reason, bool tried) const;
  void settle(PeerState& peer, Search& search, Route route);
  void finish_search(PeerState& peer);
  static std::string peer_obstacle(const Backend& backend, const PeerInfo& peer);

  Core& core_;
};

}  // namespace crossdock
