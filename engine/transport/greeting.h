#pragma once

#include <memory>
#include <vector>

#include "engine/transport/framed_stream.h"
#include "engine/transport/peer_state.h"
#include "engine/wire/handshake.h"

namespace crossdock {

/// Opens a further connection to a paired peer. It sends the `connection_hello`, and starts TLS with a key that is
/// derived from the pairing key. Immutable, and it may be used for several sockets.
class Greeting {
 public:
  /// Called under the peer's lock. `pairing_key` is the one that the peer gave to this endpoint.
  Greeting(PeerState& peer, const Key& pairing_key, std::uint64_t epoch, ConnectionKind kind,
           std::string_view transport);

  ConnectionKind kind() const { return hello_.kind; }
  Key key_for(Purpose purpose) const { return hello_.key_for(purpose, pairing_key_); }
  TicketProver handles() const { return hello_.handles(pairing_key_); }

  /// Dials the peer by TCP, over the next of its paths.
  FramedStream dial() const;
  /// Dials the peer's local socket. The descriptor goes with the hello.
  FramedStream dial_local(os::Fd descriptor) const;

 private:
  FramedStream greet(FramedStream stream, std::vector<os::Fd> descriptors) const;

  std::shared_ptr<PeerState> peer_;
  Key pairing_key_;
  ConnectionHello hello_;
};

}  // namespace crossdock
