#include "engine/initiator/open_tickets.h"

#include <algorithm>

namespace crossdock {

std::shared_ptr<RemoteState> OpenTickets::open(Ticket ticket) {
  auto remote = std::make_shared<RemoteState>(pairing_.peer().shared_from_this(), std::move(ticket));
  remotes_.add(remote->ticket.credential.id, remote);
  last_opened_ = remote->ticket.credential;
  confirm(remote);
  return remote;
}

bool OpenTickets::confirm(const std::shared_ptr<RemoteState>& remote) {
  if (remote->denied) throw Error(*remote->denied);
  if (remote->grant) return true;
  if (remote->opening) return false;
  const Credential& credential = remote->ticket.credential;
  const auto inflight = std::make_shared<InflightCount>(pairing_.endpoint().page(), credential.id);
  remote->opening = true;
  pairing_.client().call(CallKind::open, OpenCall{pairing_.prove(credential), inflight->slot()}.encode(),
                         [this, weak = std::weak_ptr(remote), inflight](const RpcReply& reply) {
                           if (const auto opened = weak.lock()) on_grant(opened, inflight, reply);
                         });
  return false;
}

void OpenTickets::on_grant(const std::shared_ptr<RemoteState>& opened, const std::shared_ptr<InflightCount>& inflight,
                           const RpcReply& reply) {
  RemoteState& remote = *opened;
  remote.opening = false;
  driver_.resume_suspended();
  if (reply.error) {
    // Only a refusal of the ticket is final. A lack of memory, say, fails just the transfers that are waiting now, and
    // a lost connection has failed those already.
    if (reply.from_peer() && reply.error->fault() == Fault::access_denied) {
      remote.denied = reply.error;
    } else if (reply.from_peer() || reply.error->fault() == Fault::failed) {
      driver_.fail_waiting_for(opened, *reply.error);
    }
    return;
  }
  Grant grant = Grant::read(reply.frame->body);
  if (grant.layout.nbytes() != remote.ticket.nbytes()) {
    remote.denied.emplace(Fault::access_denied, "the ticket has been altered");
    return;
  }
  if (remote.released || remote.denied) return;
  inflight->set_owner(reply.page);
  if (grant.drained) drainable_.add(inflight->ticket(), inflight);
  remote.salted = std::make_shared<SaltedLayout>(grant);
  remote.grant = std::move(grant);
  remote.inflight = inflight;
}

void OpenTickets::deny(TicketId ticket, const Error& error) {
  for (const auto& remote : remotes_.take(ticket)) {
    remote->denied = error;
    remote->drop_grant();
  }
  if (last_opened_.id == ticket) last_opened_ = {};
  driver_.resume_suspended();
}

std::function<bool()> OpenTickets::drain(TicketId ticket, bool owner_is_closing) {
  const std::vector<std::shared_ptr<InflightCount>> counts = drainable_.find(ticket);
  for (const auto& count : counts) count->mark_revoked(owner_is_closing);
  deny(ticket, invalid_ticket(owner_is_closing));
  return [counts] { return std::ranges::all_of(counts, &InflightCount::idle); };
}

std::vector<Credential> OpenTickets::to_show(std::size_t most) {
  std::vector<Credential> tickets;
  if (last_opened_.id != TicketId{}) tickets.push_back(last_opened_);
  for (const auto& remote : remotes_.list(most - tickets.size())) tickets.push_back(remote->ticket.credential);
  return tickets;
}

void OpenTickets::on_refused(std::span<const Credential> tickets, const Error& error) {
  for (const Credential& ticket : tickets) deny(ticket.id, error);
  last_refusal_ = Clock::now();
}

void OpenTickets::drop_grants() {
  for (const auto& remote : remotes_.list()) remote->drop_grant();
  for (const auto& count : drainable_.list()) count->mark_disconnected();
  driver_.resume_suspended();
}

}  // namespace crossdock
