#pragma once

#include <memory>
#include <vector>

#include "engine/memory/access_guard.h"
#include "engine/wire/ticket.h"

namespace crossdock {

class ServerConnection;

/// The memory of a ticket, as the owner's own threads serve it.
struct ExportedMemory {
  Layout layout;  ///< Addresses. The tags index `places`.
  std::vector<Place> places;
  /// A thread touches the memory only from inside this guard, which closes when the ticket is revoked.
  AccessGuard guard;
};

/// What the owner's end of a connection needs of the owner. It is a part of the connection's peer.
class ServerHost {
 public:
  /// Throws unless the proof is of a valid ticket that allows that access. The caller holds no lock.
  virtual std::shared_ptr<ExportedMemory> admit(const TicketProof& proof, TicketProver& scope, Access wanted) = 0;
  /// It needs no lock.
  virtual bool endpoint_is_closing() const = 0;
  /// The connection touches no memory any more. Called under the peer's lock.
  virtual void connection_ended(const ServerConnection& connection) = 0;

 protected:
  ~ServerHost() = default;
};

}  // namespace crossdock
