#include "engine/control/dialler_handshake.h"

#include "engine/os/system.h"

namespace crossdock {

DiallerHandshake::DiallerHandshake(const Identity& identity, Incarnation to, const Key& pairing_key,
                                   std::vector<Credential> tickets)
    : identity_(identity),
      pairing_key_(pairing_key),
      tickets_(std::move(tickets)),
      hello_{identity.public_key(), to, os::random<Key>()} {
  if (pairing_key) hello_.pairing_proof = hello_.proof_of(pairing_key);
  TicketProver prover = hello_.prover();
  for (const Credential& ticket : tickets_) hello_.tickets.push_back(prover.prove(ticket));
}

void DiallerHandshake::start_tls(Frame& received, FramedStream& stream) const {
  if (received.kind != FrameKind::proceed) throw Malformed("expected a reply to the hello");
  const Proceed proceed = Proceed::read(received.body);
  if (incarnation_of(proceed.from) != hello_.to) throw Malformed("it is not the endpoint that issued the ticket");
  if (proceed.secret > tickets_.size() || (proceed.secret == 0 && !pairing_key_)) {
    throw Malformed("it picks a key that was not offered");
  }
  const Key& secret = proceed.secret == 0 ? pairing_key_ : tickets_[proceed.secret - 1].key;
  stream.start_tls(TlsRole::client, hello_.tls_key(secret, identity_, proceed.from));
}

}  // namespace crossdock
