// The handles of what belongs to a peer.

#include <stdexcept>

#include "engine/endpoint/engine.h"
#include "engine/os/interrupt.h"

namespace crossdock {

const std::string& Peer::name() const { return state_->name; }

const std::string& Peer::address() const { return state_->address; }

std::string Peer::explain() const {
  Core& core = *state_->core;
  wait_interruptibly(core.settings.timeout, [&](Duration turn) {
    auto lock = core.lock();
    return core.changed.wait_for(lock, turn, [&] { return state_->session || !state_->outgoing || core.closed; });
  });
  const auto lock = core.lock();
  return core.router.explain(*state_);
}

const RemoteState& first_holding(const RemoteSpan& span) {
  if (span.sources().empty()) throw std::invalid_argument("the remote side is empty, so it names no peer");
  return *span.sources().front();
}

Peer peer_of(const RemoteSpan& span) { return Peer(first_holding(span).peer); }

Remote::Remote(const std::shared_ptr<RemoteState>& holding)
    : RemoteSpan(Layout(Pattern::run(0, holding->ticket.nbytes())), Sources(holding)) {}

Access Remote::access() const { return sources()[0]->ticket.access; }

std::vector<std::pair<std::string, RemoteSpan>> Remote::named_spans() const {
  const Ticket& ticket = sources()[0]->ticket;
  std::vector<std::pair<std::string, RemoteSpan>> all;
  if (!ticket.named) return all;
  for (const Ticket::Part& part : ticket.parts)
    all.emplace_back(part.name, slice(part.start, part.start + part.nbytes));
  return all;
}

std::optional<RemoteSpan> Remote::named_span(std::string_view name) const {
  const Ticket::Part* found = sources()[0]->part_named(name);
  if (!found) return {};
  return slice(found->start, found->start + found->nbytes);
}

std::string_view Remote::description(std::string_view name) const {
  const Ticket& ticket = sources()[0]->ticket;
  if (!ticket.named) return name.empty() && ticket.parts.size() == 1 ? ticket.parts[0].description : std::string_view();
  const Ticket::Part* found = sources()[0]->part_named(name);
  return found ? found->description : std::string_view();
}

const Ticket::Part* RemoteState::part_named(std::string_view name) const {
  if (!ticket.named) return nullptr;
  std::call_once(indexed_, [this] {
    for (const Ticket::Part& part : ticket.parts) parts_by_name_.emplace(part.name, &part);
  });
  const auto found = parts_by_name_.find(name);
  return found == parts_by_name_.end() ? nullptr : found->second;
}

void Remote::close() const {
  const std::shared_ptr<RemoteState>& holding = sources()[0];
  Core& core = *holding->peer->core;
  if (core.fork_guard.inherited()) return;
  auto lock = core.lock();
  holding->closed = true;
  const auto users = core.transfers.users_of(holding.get());
  lock.unlock();
  const auto detached = finish_detached(core, users, {core.settings.timeout, true});

  lock.lock();
  const auto ending = core.transfers.fail_all(users, {Fault::cancelled, "its remote was closed"});
  holding->released = true;
  holding->drop_grant();
  lock.unlock();
  wait_interruptibly(ending);
  throw_unseen_failure(detached);
}

}  // namespace crossdock
