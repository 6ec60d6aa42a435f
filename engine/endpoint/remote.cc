// The methods of Peer and Remote.

#include "crossdock/endpoint.h"
#include "engine/endpoint/closing.h"
#include "engine/endpoint/peer_parts.h"
#include "engine/os/interruptible_wait.h"

namespace crossdock {

const std::string& Peer::name() const { return state_->name(); }

const std::string& Peer::address() const { return state_->address(); }

std::string Peer::explain() const {
  PeerParts& peer = PeerParts::of(*state_);
  const Pairing& pairing = peer.pairing();
  const LocalEndpoint& endpoint = pairing.endpoint();
  endpoint.require_own_process();
  poll_interruptibly(endpoint.settings().timeout, [&] {
    const std::scoped_lock lock(peer.mutex());
    return pairing.session() || !pairing.dialled_session() || endpoint.closed();
  });
  const std::scoped_lock lock(peer.mutex());
  return peer.send().routes().explain();
}

Peer peer_of(const RemoteSpan& span) { return Peer(first_remote(span).peer); }

Remote::Remote(const std::shared_ptr<RemoteState>& state)
    : RemoteSpan(Layout(Pattern::run(0, state->ticket.nbytes())), Sources(state)) {}

Access Remote::access() const { return sources().front()->ticket.access; }

std::vector<std::pair<std::string, RemoteSpan>> Remote::named_spans() const {
  const Ticket& ticket = sources().front()->ticket;
  std::vector<std::pair<std::string, RemoteSpan>> all;
  if (!ticket.named) return all;
  for (const Ticket::Part& part : ticket.parts)
    all.emplace_back(part.name, slice(part.start, part.start + part.nbytes));
  return all;
}

std::optional<RemoteSpan> Remote::named_span(std::string_view name) const {
  const Ticket::Part* found = sources().front()->part_named(name);
  if (!found) return {};
  return slice(found->start, found->start + found->nbytes);
}

std::string_view Remote::description(std::string_view name) const {
  const Ticket& ticket = sources().front()->ticket;
  if (!ticket.named) return name.empty() && ticket.parts.size() == 1 ? ticket.parts[0].description : std::string_view();
  const Ticket::Part* found = sources().front()->part_named(name);
  return found ? found->description : std::string_view();
}

void Remote::close() const {
  RemoteState& remote = *sources().front();
  PeerParts& peer = PeerParts::of(*remote.peer);
  const LocalEndpoint& endpoint = peer.pairing().endpoint();
  if (endpoint.inherited()) return;
  {
    const std::scoped_lock lock(peer.mutex());
    remote.closed = true;
  }
  peer.channels().on_remote_closed(remote);
  const PeerTransfers users = find_users(peer.initiator().index, &remote);
  const PeerTransfers detached = finish_detached(users, {endpoint.settings().timeout, true});
  const std::vector<Transfer> ending = cancel_all(users, "its remote was closed");
  {
    const std::scoped_lock lock(peer.mutex());
    remote.released = true;
    remote.drop_grant();
  }
  wait_until_ended(ending);
  FailureReports::throw_unseen(detached);
}

}  // namespace crossdock
