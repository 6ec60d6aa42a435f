#pragma once

#include <string>
#include <vector>

#include "engine/transport/framed_stream.h"
#include "engine/wire/handshake.h"

namespace crossdock {

/// The dialler's part in opening a control connection, up to where TLS starts. It shows proofs of its secrets, and
/// never the secrets, because anyone may be listening at the peer's address.
class DiallerHandshake {
 public:
  DiallerHandshake(const Identity& identity, Incarnation to, const Key& pairing_key, std::vector<Credential> tickets);

  /// The first bytes to send.
  std::string greeting() const { return preamble() + frame(FrameKind::hello, hello_.encode()); }
  const std::vector<Credential>& tickets() const { return tickets_; }

  /// Takes the listener's `proceed`. Throws Malformed if that is not from the endpoint that was dialled.
  void start_tls(Frame& received, FramedStream& stream) const;

 private:
  const Identity& identity_;
  Key pairing_key_;
  std::vector<Credential> tickets_;
  Hello hello_;
};

}  // namespace crossdock
