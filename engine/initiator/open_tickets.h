#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/control/pairing.h"
#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// The tickets of one peer that this endpoint has opened. It has the owner confirm each, and learns of their
/// revocation. Used under the peer's lock.
class OpenTickets {
 public:
  OpenTickets(Pairing& pairing, TransferDriver& driver) : pairing_(pairing), driver_(driver) {}

  std::shared_ptr<RemoteState> open(Ticket ticket);

  /// Whether the owner has confirmed the ticket. If not, it is asked, and suspended transfers are resumed at the reply.
  /// Throws if the owner has refused the ticket.
  bool confirm(const std::shared_ptr<RemoteState>& remote);

  /// The owner has refused the ticket, or has revoked it.
  void deny(TicketId ticket, const Error& error);
  /// Stops direct copies through a revoked ticket. The result says whether the last of them has ended.
  std::function<bool()> drain(TicketId ticket, bool owner_is_closing);

  /// Up to `most` tickets to show in a handshake.
  std::vector<Credential> to_show(std::size_t most);
  void on_refused(std::span<const Credential> tickets, const Error& error);
  /// When a handshake last refused some. That is progress for transfers through the others.
  Instant last_refusal() const { return last_refusal_; }

  /// A session has ended, so news of revoked tickets may have been lost. Each ticket must be confirmed again.
  void drop_grants();

 private:
  void on_grant(const std::shared_ptr<RemoteState>& opened, const std::shared_ptr<InflightCount>& inflight,
                const RpcReply& reply);

  Pairing& pairing_;
  TransferDriver& driver_;
  TicketIndex<RemoteState> remotes_;
  /// The counts of the tickets that the owner will ask this endpoint to drain.
  TicketIndex<InflightCount> drainable_;
  /// The last ticket that was opened, in case its handle is dropped before the handshake.
  Credential last_opened_;
  Instant last_refusal_;
};

}  // namespace crossdock
