#pragma once

// The first frames on a connection to an endpoint's listener. docs/internals/protocol.md describes them.

#include <string>
#include <vector>

#include "engine/os/socket.h"
#include "engine/wire/codec.h"
#include "engine/wire/ticket.h"

namespace crossdock {

/// Opens a control connection, in the clear. It proves the pairing key or some tickets, of which one must be valid.
struct Hello {
  static constexpr std::size_t kMaxTickets = 96;

  PublicKey from{};
  Incarnation to{};
  Key nonce;  ///< The scope of the proofs.
  Key pairing_proof;
  std::vector<TicketProof> tickets;

  TicketProver prover() const { return {Purpose::hello, nonce}; }
  Key proof_of(const Key& pairing_key) const { return prover().prove({.key = pairing_key}).tag; }
  /// The pre-shared key of the connection. It depends on the secret that the listener has picked, on the identities of
  /// both ends, and on every byte of the hello.
  Key tls_key(const Key& secret, const Identity& ours, const PublicKey& theirs) const;

  std::string encode() const;
  static Hello read(Reader& in);
};

/// Accepts a hello, in the clear. All that follows is TLS.
struct Proceed {
  PublicKey from{};
  std::uint32_t secret = 0;  ///< 0 for the pairing key, or else the position of one of the hello's tickets, from 1 up.

  std::string encode() const;
  static Proceed read(Reader& in);
};

/// What each side says of itself once the connection is encrypted: the body of an `introduction` or a `welcome`.
struct EndpointInfo {
  std::string name;
  std::string addresses;  ///< With commas between them.
  std::string boot_id;
  std::vector<std::string> transports;
  Key key;  ///< The pairing key that the other side must prove when it dials this endpoint.
  bool encrypts_data = true;
  bool allows_compression = true;

  std::string encode() const;
  static EndpointInfo read(Reader& in);
};

/// What a connection between two paired endpoints carries.
enum class ConnectionKind : std::uint8_t {
  bulk = 0,
  express = 1,  ///< Only small transfers.
  calls = 2,    ///< Atomics, signals and notifications, over a NIC.
  extra = 3,    ///< Bulk data too, but the owner may refuse it, since the holder has another connection for that.
};

/// Opens a further connection between two paired endpoints, in the clear. It gets no reply, and TLS follows at once.
struct ConnectionHello {
  Incarnation from{};
  Key nonce;
  std::uint64_t epoch = 0;
  ConnectionKind kind = ConnectionKind::bulk;
  std::string transport;
  Key proof;  ///< The key that is derived for Purpose::hello.

  /// Derives a key of this connection from the pairing key, and from every field but the proof.
  Key key_for(Purpose purpose, const Key& pairing_key) const;
  /// Makes and checks the handles that stand for tickets in this connection's requests.
  TicketProver handles(const Key& pairing_key) const {
    return {Purpose::handle, key_for(Purpose::handle, pairing_key)};
  }

  std::string encode() const;
  static ConnectionHello read(Reader& in);
};

/// The local socket on which an endpoint listens for peers on its host.
os::Address local_address_of(Incarnation incarnation);

}  // namespace crossdock
