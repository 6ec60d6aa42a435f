#pragma once

// The first frames on a connection to an endpoint's listener. docs/internals/protocol.md describes them.

#include <string>
#include <vector>

#include "engine/os/socket.h"
#include "engine/wire/codec.h"
#include "engine/wire/ticket.h"

namespace crossdock {

/// What each side says of itself in a handshake. It is the whole body of a `welcome`.
struct EndpointInfo {
  std::string name;
  std::string address;
  std::string boot_id;
  std::vector<std::string> transports;
  Key key;  ///< The pairing key that the other side must present when it dials this endpoint.

  void write(Writer& out) const;
  static EndpointInfo read(Reader& in);
};

/// Opens a control connection. Either the pairing key or one of the tickets must be valid.
struct Hello {
  static constexpr std::size_t kMaxTickets = 96;

  Incarnation from{};
  Incarnation to{};
  Key pairing;
  std::vector<Credential> tickets;
  EndpointInfo endpoint;

  std::string encode() const;
  static Hello read(Reader& in);
};

/// Opens a data connection between two paired endpoints. It gets no reply.
struct ConnectionHello {
  Incarnation from{};
  Key pairing;
  std::uint64_t epoch = 0;
  bool express = false;  ///< The connection carries only small transfers.
  std::string transport;

  std::string encode() const;
  static ConnectionHello read(Reader& in);
};

/// The local socket on which an endpoint listens for peers on its host.
os::Address local_address_of(Incarnation incarnation);

}  // namespace crossdock
