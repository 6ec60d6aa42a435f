#include "engine/endpoint/peer_parts.h"

#include "engine/channel/owner_end.h"

namespace crossdock {

PeerParts::PeerParts(const Contexts& contexts, Incarnation incarnation, std::string name, std::string address)
    : PeerState(contexts.pairing.endpoint.context(), incarnation, std::move(name), std::move(address)),
      endpoint_(contexts.endpoint),
      initiator_(contexts.initiator),
      exports_(contexts.owner.exports),
      channels_(contexts.channels),
      pairing_(contexts.pairing, *this, *this),
      served_(contexts.owner, pairing_),
      send_(contexts.initiator, pairing_, [this](std::string_view payload) { served_.deliver(payload); }),
      target_ends_(pairing_, send_) {}

void PeerParts::on_call(const IncomingCall& call, Reader& in) {
  switch (call.kind) {
    case CallKind::drain:
      return send_.on_drain(call, DrainCall::read(in));
    case CallKind::attach:
      return attach_owner_end(target_ends_, exports_, channels_, call, AttachCall::read(in));
    case CallKind::detach:
      return target_ends_.on_detach(call, DetachCall::read(in));
    default:
      return served_.on_call(call, in);
  }
}

void PeerParts::on_data_connection(const ConnectionHello& hello, FramedStream socket,
                                   std::span<const os::Fd> descriptors) {
  served_.on_data_connection(hello, std::move(socket), descriptors);
}

void PeerParts::on_tickets_refused(std::span<const Credential> tickets, const Error& error) {
  send_.tickets().on_refused(tickets, error);
}

void PeerParts::on_session_lost() {
  send_.on_session_lost();
  served_.on_session_lost();
  target_ends_.on_session_lost();
}

void PeerParts::on_peer_lost(const Error& error) {
  send_.on_peer_lost(error);
  target_ends_.on_peer_lost(error);
}

bool PeerParts::on_tick(const Tick& tick) {
  send_.deadlines().check(tick);
  return !send_.active().all().empty();
}

void PeerParts::add_stats(Stats& stats) {
  const std::scoped_lock lock(mutex());
  stats.peers += pairing_.session() ? 1U : 0U;
  stats.connections += (pairing_.dialled_session() ? 1U : 0U) + served_.rail_count();
  send_.add_stats(stats);
}

void PeerParts::shut_down() {
  const std::scoped_lock lock(mutex());
  pairing_.shut_down();
  served_.clear();
  send_.clear();
  target_ends_.clear();
}

}  // namespace crossdock
