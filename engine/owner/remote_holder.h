#pragma once

#include <memory>

#include "engine/control/pairing.h"
#include "engine/owner/served_rails.h"

namespace crossdock {

/// The ways in which a peer can touch this endpoint's memory, unseen by any control page. Its peer's lock guards it.
struct DirectAccess {
  ServedRails rails;
  /// The peer is not local, and has been given a handle to map. Nothing here can take that back.
  bool maps_remotely = false;
};

/// A holder of one ticket that copies by itself from elsewhere, or through NICs. To fence it, the owner asks it to
/// drain, or closes its rails.
class RemoteHolder : public std::enable_shared_from_this<RemoteHolder> {
 public:
  /// `session` carries the grant. `access` is a part of the same peer as `pairing`.
  RemoteHolder(Pairing& pairing, const DirectAccess& access, const std::shared_ptr<Session>& session);

  const PeerState& peer() const { return pairing_->peer(); }

  /// Whether the peer has gone, and can touch nothing any more. It needs no lock.
  bool gone() const { return pairing_->gone() && !access_.rails.closing(); }

  /// Returns whether the holder is fenced from the revoked ticket, and if not takes the next step towards that.
  /// `timeout` is the revoke's. It takes the peer's lock.
  bool fence(TicketId ticket, Duration timeout);

 private:
  bool is_fenced() const;
  void ask_to_drain(TicketId ticket);

  const std::shared_ptr<Pairing> pairing_;
  const DirectAccess& access_;
  const std::weak_ptr<Session> session_;
  const bool local_;

  // The peer's lock guards these.
  bool asking_ = false;
  Instant first_asked_ = kNever;
  Instant drained_ = kNever;
};

}  // namespace crossdock
