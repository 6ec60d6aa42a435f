#pragma once

#include <memory>

#include "engine/stream/stream_backend.h"
#include "engine/transport/link_host.h"

namespace crossdock {

/// What a holder's connection needs to dial its peer. It is made under the peer's lock, and used without it.
class Dialler {
 public:
  Dialler(LinkHost& host, StreamBackend& backend, ConnectionKind kind)
      : Dialler(host.peer(), host.status(), backend, kind) {}

  std::unique_ptr<Stream> dial() const { return backend_.dial(peer_, greeting_); }
  TicketProver handles() const { return greeting_.handles(); }

 private:
  Dialler(PeerState& peer, const PeerStatus& status, StreamBackend& backend, ConnectionKind kind)
      : backend_(backend), peer_(*status.info), greeting_(peer, status.key, status.epoch, kind, backend.name()) {}

  StreamBackend& backend_;
  const PeerInfo peer_;
  const Greeting greeting_;
};

}  // namespace crossdock
