#pragma once

// Keys, and what is derived from them. No key of a ticket is ever sent: a holder sends proofs that it knows the key.

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/memory/ticket_id.h"

struct evp_pkey_st;

namespace crossdock {

/// Identifies one endpoint from its creation until it closes. A process that restarts gets a new incarnation.
enum class Incarnation : std::uint64_t {};

/// A random secret. A key of all zeros means that there is none.
struct Key {
  std::array<std::uint64_t, 2> words{};

  explicit operator bool() const { return (words[0] | words[1]) != 0; }
  /// The comparison takes the same time wherever the keys differ, so that timing reveals nothing.
  bool operator==(const Key& other) const { return ((words[0] ^ other.words[0]) | (words[1] ^ other.words[1])) == 0; }
};

/// What a derived key is for. One that was derived for one purpose is useless for any other.
enum class Purpose : std::uint8_t {
  hello = 1,       ///< A proof in the first frame of a connection.
  tls = 2,         ///< The pre-shared key of a socket's TLS.
  call = 3,        ///< A proof in a call.
  handle = 4,      ///< A proof in a data connection's request, and the scope of those proofs.
  fabric_tls = 5,  ///< The pre-shared key of the TLS that carries calls over a NIC.
};

/// The first 128 bits of the HMAC-SHA-256 of the purpose and the context.
Key derive_key(const Key& secret, Purpose purpose, std::string_view context);

/// The secret part of a ticket.
struct Credential {
  TicketId id{};
  Key key;
};

/// What a holder presents to the owner in order to use a ticket. It is valid only in the scope that it was made for.
struct TicketProof {
  TicketId id{};
  Key tag;

  bool operator==(const TicketProof&) const = default;
};

/// Makes and checks the proofs of one scope: one hello, one holder's calls, or one data connection. It remembers the
/// last proof, since most requests use the same ticket as the one before. One thread uses it at a time.
class TicketProver {
 public:
  TicketProver(Purpose purpose, const Key& scope) : purpose_(purpose), scope_(scope) {}
  static TicketProver for_calls_of(Incarnation holder) {
    return {Purpose::call, {{static_cast<std::uint64_t>(holder), 0}}};
  }

  TicketProof prove(const Credential& credential);

 private:
  Purpose purpose_;
  Key scope_;
  Key last_key_;
  Key last_tag_;
};

using PublicKey = std::array<std::uint8_t, 32>;

/// An incarnation is a hash of the endpoint's public key, so a ticket says who its owner is.
Incarnation incarnation_of(const PublicKey& key);

/// An endpoint's X25519 key pair. All the holders of a ticket know its key, so that key alone would let any of them
/// pose as the owner, or as another holder. Thread-safe.
class Identity {
 public:
  Identity();

  const PublicKey& public_key() const { return public_key_; }
  Incarnation incarnation() const { return incarnation_of(public_key_); }
  /// A secret that only this endpoint and the other can compute. Throws Malformed if the key is not valid.
  std::string shared_secret(const PublicKey& theirs) const;

 private:
  std::unique_ptr<evp_pkey_st, void (*)(evp_pkey_st*)> key_;
  PublicKey public_key_{};
};

}  // namespace crossdock
