#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/initiator/ticket_index.h"
#include "engine/transport/backend.h"
#include "engine/transport/peer_link.h"
#include "engine/wire/protocol.h"
#include "engine/wire/ticket.h"

namespace crossdock {

struct RemoteState;
struct Placement;

/// The route from one kind of local memory to one buffer of a peer. Immutable once settled, but for its notes.
struct Choice {
  RemoteBuffer buffer;
  bool settled = false;
  mutable bool used = false;  ///< By some ticket; only for the counters.
  std::size_t rank = 0;       ///< Of its backend.
  Route route;                ///< Its link is null if there is none,
  std::string refusal;        ///< and this says why.
  /// Set if a better route failed when it was tried. The cause may pass, so the search is repeated that long after the
  /// choice is first used.
  std::optional<Duration> lifetime;
  mutable Instant expires = kNever;
  mutable TicketIndex<RemoteState> users;  ///< To be told if the owner frees the buffer.
};

/// The routes from one kind of local memory to all of a ticket. Immutable.
struct Routing : Target {
  Place local;
  BackendSet avoided = 0;
  BackendSet passed_over = 0;                          ///< Those of them that would have been chosen.
  std::vector<std::shared_ptr<const Choice>> choices;  ///< By the grant's buffers.
  Instant expires = kNever;                            ///< The earliest of theirs.
  Link* only = nullptr;                                ///< Set if one link serves them all.
  Layout zones;  ///< Otherwise: the ticket's own offsets, tagged with their buffer.
};

inline const Routing& routing_of(const Target& target) { return static_cast<const Routing&>(target); }

/// An opened ticket. Guarded by the endpoint's lock, but for the constants.
struct RemoteState {
  RemoteState(std::shared_ptr<PeerState> owner, Ticket opened) : peer(std::move(owner)), ticket(std::move(opened)) {}

  /// Null if the ticket has no span of that name. Needs no lock.
  const Ticket::Part* part_named(std::string_view name) const;

  const std::shared_ptr<PeerState> peer;
  const Ticket ticket;

  bool closed = false;    ///< No transfer may start through it.
  bool released = false;  ///< Nor does any need it still.
  bool opening = false;
  std::optional<Error> denied;
  /// These last until a connection to the owner breaks.
  std::optional<Grant> grant;
  std::shared_ptr<InflightCount> claim;
  std::shared_ptr<const Placement> placement;
  std::vector<std::shared_ptr<const Routing>> routings;
  std::vector<Routing> drafts;  ///< Their choices are those that have been settled so far.

  void drop_grant() {
    grant.reset();
    claim.reset();
    placement.reset();
    routings.clear();
    drafts.clear();
  }

 private:
  mutable std::once_flag indexed_;
  mutable std::unordered_map<std::string_view, const Ticket::Part*> parts_by_name_;
};

/// Throws std::invalid_argument if the span is an empty list.
const RemoteState& first_holding(const RemoteSpan& span);

}  // namespace crossdock
