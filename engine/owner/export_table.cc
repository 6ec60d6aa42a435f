#include "engine/owner/export_table.h"

#include <stdexcept>

#include "engine/endpoint/engine.h"
#include "engine/memory/key_ranges.h"
#include "engine/os/cursor.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

constexpr Duration kPatienceForDrain = 1s;

// Only when their number has doubled, so that an open costs the same however many hold the ticket.
void sweep_neighbours(Export& exported) {
  if (exported.neighbours.size() <= 2 * exported.neighbours_after_sweep) return;
  const TicketId ticket = exported.credential.id;
  std::erase_if(exported.neighbours, [&](const auto& entry) {
    const auto& [page, slot] = entry.first;
    return page->alive() ? !page->holds(slot, ticket) : !page->may_be_copying(slot, ticket);
  });
  exported.neighbours_after_sweep = exported.neighbours.size();
}

void sweep_distant(Export& exported) {
  if (exported.distant.size() <= 2 * exported.distant_after_sweep) return;
  std::erase_if(exported.distant, [](const auto& entry) { return entry.first->departed && entry.second->fenced(); });
  exported.distant_after_sweep = exported.distant.size();
}

}  // namespace

std::pair<std::uint64_t, std::uint32_t> locate_word(const Layout& layout, std::uint64_t offset) {
  const Cursor word(layout, offset);
  if (word.ended()) throw Error(Fault::access_denied, "the word lies outside the ticket");
  // Runs that touch are not always joined, but then their layout's user split the word on purpose.
  if (word.left() < sizeof(std::uint64_t) || word.address() % sizeof(std::uint64_t) != 0) {
    throw Error(Fault::failed, "the word is not 8 adjacent bytes, aligned to 8, in its owner's memory");
  }
  return {word.address(), word.tag()};
}

bool Export::Distant::fenced() const {
  if (peer->rails.closing()) return false;
  if (peer->departed || Clock::now() >= drained) return true;
  if (local) return peer->rails.count() == 0;  // whatever it starts later, it checks against the control page
  const std::shared_ptr<Session> granted_over = session.lock();
  return !peer->maps_afar && (!granted_over || granted_over->closed());
}

Exports::Exports(Core& core)
    : core_(core), poller_(std::make_shared<os::FunctionTask>(core.loop, [this] { return poll(); })) {}

Credential Exports::add(const Span& span, Access access, GpuWorks unfinished) {
  check_regions(core_, span.sources(), allows(access, Access::write));
  auto exported = std::make_shared<Export>();
  exported->credential.key = os::random<Key>();
  exported->credential.id = core_.page->issue();
  exported->access = access;
  exported->layout = span.layout();
  exported->regions = span.sources();
  if (!unfinished.empty()) exported->unfinished = std::make_shared<GpuWorks>(std::move(unfinished));
  for (const auto& region : exported->regions) {
    exported->places.push_back(region->place);
    region->tickets.insert(exported->credential.id);
  }
  live_.emplace(exported->credential.id, exported);
  return exported->credential;
}

std::shared_ptr<Export> Exports::find(const Credential& credential) const {
  const auto found = live_.find(credential.id);
  return found != live_.end() && found->second->credential.key == credential.key ? found->second : nullptr;
}

std::shared_ptr<Export> Exports::admit(const Credential& credential, Access wanted) const {
  std::shared_ptr<Export> exported = find(credential);
  if (!exported) throw revoked_ticket();
  require_access(exported->access, wanted);
  return exported;
}

bool Exports::lends_by_rails(const PeerInfo& peer) const {
  for (const std::string& transport : peer.transports) {
    Backend* backend = core_.backend_named(transport);
    if (!backend || !backend->peer_obstacle(peer).empty()) continue;
    if (backend->nics()) return true;
    if (backend->takes_any_memory()) return false;
  }
  return false;
}

Grant Exports::grant(Export& exported, const std::shared_ptr<Session>& session, std::uint32_t claim_slot) {
  const PeerInfo& peer = session->acquaintance();
  const bool by_rails = lends_by_rails(peer);
  Grant grant{.access = exported.access};
  std::vector<std::uint64_t> shifts;
  for (const auto& region : exported.regions) {
    const auto buffer = region->hold->registration.buffer();
    const bool lent =
        peer.local || by_rails || std::ranges::any_of(core_.backends, [&](const auto& backend) {
          return std::ranges::count(peer.transports, backend->name()) > 0 && backend->lends_afar(*buffer, peer);
        });
    const bool named = buffer->mappable() || by_rails;
    const BufferId any = buffer->place.kind == MemoryKind::host ? BufferId::any_host : BufferId::any_pinned;
    const auto told = by_rails ? buffer_for_peer(*region, exported.access, peer) : buffer;
    grant.buffers.push_back({named ? told->id : any, buffer->place.kind,
                             static_cast<std::uint16_t>(buffer->place.device), buffer->size, buffer->range.sharing,
                             buffer->mappable(), lent, !(named && lent) || allows(exported.access, Access::write),
                             lent ? buffer->origin() + core_.salt : 0});
    if (named && lent) {
      told->named = true;
      session->peer()->named.insert(told->id);
    }
    shifts.push_back(lent ? -buffer->origin() : core_.salt);
    grant.drained |= by_rails || (lent && !peer.local);
  }
  for (Pattern pattern : exported.layout.patterns()) {
    pattern.shift(shifts[pattern.tag]);
    grant.layout.append(std::move(pattern));
  }

  if (peer.local) {
    sweep_neighbours(exported);
    exported.neighbours.try_emplace({session->page(), claim_slot}, session->peer()->label());
  }
  if (grant.drained) {
    sweep_distant(exported);
    exported.distant[session->peer().get()] = std::make_shared<Export::Distant>(session->peer(), session, peer.local);
  }
  return grant;
}

Transfer Exports::revoke(const Credential& credential) {
  const auto found = live_.find(credential.id);
  if (found != live_.end() && found->second->credential.key != credential.key) {
    throw std::invalid_argument("the ticket's key is wrong");
  }
  return revoke(std::vector{credential.id}, core_.settings.timeout);
}

Transfer Exports::revoke_all(Duration timeout) {
  std::vector<TicketId> tickets;
  for (const auto* table : {&live_, &retiring_}) {
    for (const auto& [ticket, exported] : *table) tickets.push_back(ticket);
  }
  return revoke(tickets, timeout);
}

Transfer Exports::revoke(const std::vector<TicketId>& tickets, Duration timeout) {
  Revocation revocation{std::make_shared<TransferState>(core_.shared_from_this(), TransferState::Kind::revoke),
                        timeout};
  for (const TicketId ticket : tickets) {
    if (auto node = live_.extract(ticket)) {
      core_.page->withdraw(ticket);
      node.mapped()->guard.close();
      retiring_.insert(std::move(node));
    }
    if (retire_if_fenced(ticket)) continue;
    Duration& least = retiring_.at(ticket)->timeout;
    least = std::min(least, timeout);
    revocation.tickets.push_back(ticket);
  }
  Transfer transfer(revocation.operation);
  if (revocation.tickets.empty()) {
    core_.transfers.succeed(*revocation.operation);
  } else if (stopped_) {
    time_out(revocation);
  } else {
    last_revoked_ = revocation.began = Clock::now();
    revocations_.push_back(std::move(revocation));
    poller_->wake();
  }
  return transfer;
}

std::string Exports::straggler(Export& exported) {
  const TicketId ticket = exported.credential.id;
  std::erase_if(exported.neighbours,
                [&](const auto& entry) { return !entry.first.page->may_be_copying(entry.first.slot, ticket); });
  std::erase_if(exported.distant, [](const auto& entry) { return entry.second->fenced(); });
  for (const auto& [peer, holder] : exported.distant) ask_to_drain(exported, holder);
  if (!exported.neighbours.empty()) return fmt::format("peer {}", exported.neighbours.begin()->second);
  if (!exported.distant.empty()) return fmt::format("peer {}", exported.distant.begin()->first->label());
  return exported.guard.empty() ? "" : "this endpoint";
}

void Exports::ask_to_drain(const Export& exported, const std::shared_ptr<Export::Distant>& holder) {
  const Instant now = Clock::now();
  holder->first_asked = std::min(holder->first_asked, now);
  // A silent holder loses its connection, and with it its rails. Its transfers under other tickets start again.
  if (now - holder->first_asked > std::min(exported.timeout / 2, kPatienceForDrain) && !holder->peer->maps_afar &&
      !holder->peer->rails.closing()) {
    return core_.connections.reconnect(*holder->peer, kNever);
  }
  if (holder->asking || holder->drained != kNever) return;
  holder->asking = true;
  holder->peer->calls.call(CallKind::drain, Writer().put(exported.credential.id).flag(core_.closed).take(),
                           [holder](const Answer& answer) {
                             holder->asking = false;
                             if (!answer.error) {
                               holder->drained = Clock::now();
                             } else if (const Fault fault = answer.error->fault();
                                        fault == Fault::peer_lost || fault == Fault::access_denied) {
                               // Its port is closed, or has a new owner.
                               holder->drained = Clock::now() + kGraceAfterDeath;
                             }
                           });
}

bool Exports::retire_if_fenced(TicketId ticket) {
  const auto found = retiring_.find(ticket);
  if (found == retiring_.end()) return true;
  Export& exported = *found->second;
  if (!straggler(exported).empty()) return false;
  for (const auto& region : exported.regions) region->tickets.erase(ticket);
  exported.regions.clear();
  exported.awaiting.reset();
  if (exported.unfinished) core_.discard(std::move(exported.unfinished));
  core_.page->retire(ticket);
  retiring_.erase(found);
  return true;
}

void Exports::time_out(const Revocation& revocation) {
  const std::string who = straggler(*retiring_.at(revocation.tickets.front()));
  core_.transfers.fail(
      *revocation.operation,
      {Fault::timeout, fmt::format("{} may still be in the middle of a copy after {}. The ticket stays revoked and its "
                                   "memory is kept: don't reuse it, and repeat the call later",
                                   who, in_seconds(revocation.timeout))});
}

os::Next Exports::poll() {
  const std::scoped_lock lock(core_.mutex);
  for (auto at = retiring_.begin(); at != retiring_.end();) retire_if_fenced((at++)->first);
  std::erase_if(revocations_, [&](Revocation& revocation) {
    std::erase_if(revocation.tickets, [&](TicketId ticket) { return !retiring_.contains(ticket); });
    if (revocation.tickets.empty()) {
      core_.transfers.succeed(*revocation.operation);
    } else if (Clock::now() - revocation.began >= revocation.timeout) {
      time_out(revocation);
    }
    return revocation.operation->ending();
  });
  return retiring_.empty() ? os::Next{} : os::Next::poll(last_revoked_, {});
}

void Exports::clear() {
  stopped_ = true;
  for (const Revocation& revocation : revocations_) {
    if (retiring_.empty()) core_.transfers.succeed(*revocation.operation);
    core_.transfers.fail(*revocation.operation, {Fault::cancelled, "the endpoint was closed"});
  }
  revocations_.clear();
}

}  // namespace crossdock
