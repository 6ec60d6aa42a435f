#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/initiator/ticket_index.h"
#include "engine/transport/backend_list.h"

namespace crossdock {

struct RemoteState;

/// The route from one kind of local memory to one buffer of a peer. Once it is settled, only its last three members
/// change.
struct BufferRoute {
  RemoteBuffer buffer;
  bool settled = false;
  std::size_t rank = 0;  ///< Of its backend.
  Route route;           ///< Its link is null if there is no route,
  std::string refusal;   ///< and this says why.
  /// Set if a better route failed when it was tried. The cause may pass, so the backends are probed again this long
  /// after the route is first used.
  std::optional<Duration> lifetime;

  mutable Instant expires = kNever;
  mutable bool used = false;               ///< By some ticket. Only the counters read this.
  mutable TicketIndex<RemoteState> users;  ///< These are told if the owner frees the buffer.
};

/// The routes from one kind of local memory to all the buffers of a ticket. Immutable once it is complete.
///
/// Every transfer writes its reference count, so it must not share a cache line with another peer's.
struct alignas(64) TicketRoute : Target {
  Place local;
  BackendSet avoided = 0;
  BackendSet passed_over = 0;                               ///< Those of the avoided that would have been chosen.
  std::vector<std::shared_ptr<const BufferRoute>> buffers;  ///< By the grant's buffers.
  Instant expires = kNever;                                 ///< The earliest of theirs.
  Link* only_link = nullptr;                                ///< Set if one link serves all the buffers.
  Layout by_buffer;  ///< Otherwise, the ticket's own offsets, each tagged with its buffer.
};

/// Where a ticket's bytes are, by its owner's salted addresses. Immutable.
struct SaltedLayout {
  explicit SaltedLayout(const Grant& grant);

  /// Whether any byte may lie from `begin` up to `end`, which are salted addresses too.
  bool may_overlap(std::uint64_t begin, std::uint64_t end) const { return low < end && begin < high; }

  Layout layout;
  std::uint64_t low = ~std::uint64_t{0};
  std::uint64_t high = 0;
};

/// An opened ticket: what a Remote refers to. The peer's lock guards all but the constants.
struct RemoteState {
  RemoteState(std::shared_ptr<PeerState> owner, Ticket opened) : peer(std::move(owner)), ticket(std::move(opened)) {}

  /// Null if the ticket has no span of that name. It needs no lock.
  const Ticket::Part* part_named(std::string_view name) const;

  /// Forgets what the owner has confirmed, so that the next transfer asks again.
  void drop_grant();

  const std::shared_ptr<PeerState> peer;
  const Ticket ticket;

  bool closed = false;    ///< No transfer may start through the ticket.
  bool released = false;  ///< Nor does any transfer still need it.
  bool opening = false;   ///< The owner has been asked to confirm it.
  std::optional<Error> denied;

  // These last until a control connection to the owner breaks.
  std::optional<Grant> grant;
  std::shared_ptr<InflightCount> inflight;
  std::shared_ptr<const SaltedLayout> salted;
  std::vector<std::shared_ptr<const TicketRoute>> routes;
  std::vector<TicketRoute> incomplete_routes;  ///< Each has the buffers' routes that have been settled so far.

 private:
  mutable std::once_flag parts_indexed_;
  mutable std::unordered_map<std::string_view, const Ticket::Part*> parts_by_name_;
};

/// The first ticket of the span, which names its peer. Throws std::invalid_argument if the span is an empty list.
inline const RemoteState& first_remote(const RemoteSpan& span) {
  if (span.sources().empty()) throw std::invalid_argument("the remote side is empty, so it names no peer");
  return *span.sources().front();
}

}  // namespace crossdock
