#include "engine/owner/export_table.h"

#include <algorithm>
#include <utility>

#include "engine/os/system.h"
#include "engine/owner/gpu_call.h"

namespace crossdock {

void ExportTable::add_region(RegionState& region) {
  const std::scoped_lock lock(mutex_);
  Lending::add_key_range(region);
}

Credential ExportTable::add(const Span& span, Access access, GpuWorks prior_work) {
  const auto exported = std::make_shared<Export>();
  exported->credential_.key = os::random<Key>();
  exported->access_ = access;
  exported->layout = span.layout();
  exported->regions_ = span.sources();
  for (const auto& region : span.sources()) exported->places.push_back(region->place);
  if (!prior_work.empty()) exported->prior_work_ = std::make_unique<Export::PriorWork>(std::move(prior_work));

  const std::scoped_lock lock(mutex_);
  endpoint_.require_open();
  regions_.check(span.sources(), allows(access, Access::write));
  const TicketId ticket = exported->credential_.id = endpoint_.page()->issue();
  for (const auto& region : span.sources()) by_region_[region.get()].insert(ticket);
  valid_.emplace(ticket, exported);
  return exported->credential_;
}

std::size_t ExportTable::count() const {
  const std::scoped_lock lock(mutex_);
  return valid_.size();
}

std::shared_ptr<Export> ExportTable::find(const TicketProof& proof, TicketProver& scope) const {
  const auto found = valid_.find(proof.id);
  return found != valid_.end() && scope.prove(found->second->credential_) == proof ? found->second : nullptr;
}

std::shared_ptr<Export> ExportTable::find_valid(const TicketProof& proof, TicketProver& scope) const {
  std::shared_ptr<Export> exported = find(proof, scope);
  if (!exported) throw endpoint_.ticket_refusal();
  return exported;
}

std::optional<Key> ExportTable::key_of(const TicketProof& proof, TicketProver& scope) const {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Export> exported = find(proof, scope);
  return exported ? std::optional(exported->credential_.key) : std::nullopt;
}

std::shared_ptr<Export> ExportTable::admit(const TicketProof& proof, TicketProver& scope, Access wanted) const {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Export> exported = find_valid(proof, scope);
  require_access(exported->access_, wanted);
  if (exported->prior_work_) throw Error(Fault::access_denied, "the ticket has not been opened");
  return exported;
}

std::optional<Grant> ExportTable::grant(const OpenCall& call, const Holder& holder) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Export> exported = find_valid(call.ticket, holder.pairing.their_proofs());
  if (exported->prior_work_) {
    await_prior_work(exported, holder.pairing);
    return {};
  }
  Grant grant = describe(*exported, holder);
  sweep_holders(*exported);
  const PeerState& peer = holder.pairing.peer();
  if (holder.session->info().local) {
    exported->local_holders_.try_emplace({holder.session->page(), call.inflight_slot}, peer.label());
  }
  if (grant.drained) {
    exported->remote_holders_[&peer] = std::make_shared<RemoteHolder>(holder.pairing, holder.access, holder.session);
  }
  return grant;
}

void ExportTable::await_prior_work(const std::shared_ptr<Export>& exported, Pairing& pairing) {
  Export::PriorWork& prior = *exported->prior_work_;
  if (prior.failure) throw Error(*prior.failure);
  prior.waiting.insert(pairing.peer().share(pairing.server()));
  if (prior.works.empty()) return;
  auto poll = [this, exported, works = std::exchange(prior.works, {})]() mutable -> std::optional<std::uint64_t> {
    if (exported->guard.closed()) throw endpoint_.ticket_refusal();
    return all_done(works) ? std::optional(0) : std::nullopt;
  };
  std::make_shared<GpuCall>(endpoint_.context().workers, std::move(poll),
                            [this, exported](std::uint64_t /*word*/, const std::optional<Error>& failure) {
                              on_prior_work_ended(*exported, failure);
                            })
      ->wake();
}

void ExportTable::on_prior_work_ended(Export& exported, const std::optional<Error>& failure) {
  std::unique_lock lock(mutex_);
  if (!exported.prior_work_) return;
  const auto waiting = std::exchange(exported.prior_work_->waiting, {});
  exported.prior_work_->failure = failure;
  if (!failure) exported.prior_work_.reset();
  lock.unlock();
  for (const auto& weak : waiting) {
    if (const std::shared_ptr<RpcServer> server = weak.lock()) server->retry();
  }
}

Grant ExportTable::describe(Export& exported, const Holder& holder) {
  const PeerInfo& peer = holder.session->info();
  const bool by_keys = lending_.shares_keys_with(peer);
  const std::uint64_t salt = regions_.address_salt();
  Grant grant{.access = exported.access_};
  std::vector<std::uint64_t> shifts;
  for (const auto& region : exported.regions_) {
    const std::shared_ptr<const Buffer> buffer = region->buffer();
    const bool lent = peer.local || by_keys || lending_.maps_remotely(*buffer, peer);
    const bool named = buffer->mappable() || by_keys;
    const BufferId kind_id = buffer->place.kind == MemoryKind::host ? BufferId::any_host : BufferId::any_pinned;
    const auto shown = by_keys ? lending_.buffer_for_keys(*region, exported.access_, peer) : buffer;
    grant.buffers.push_back({.id = named ? shown->id : kind_id,
                             .kind = buffer->place.kind,
                             .device = static_cast<std::uint16_t>(buffer->place.device),
                             .size = buffer->size,
                             .sharing = buffer->range.sharing,
                             .mappable = buffer->mappable(),
                             .lent = lent,
                             .writable = !(named && lent) || allows(exported.access_, Access::write),
                             .salted_origin = lent ? buffer->origin() + salt : 0});
    if (named && lent) {
      shown->named = true;
      holder.known_buffers.insert(shown->id);
    }
    shifts.push_back(lent ? -buffer->origin() : salt);
    grant.drained |= by_keys || (lent && !peer.local);
  }
  for (Pattern pattern : exported.layout.patterns()) {
    pattern.shift(shifts[pattern.tag]);
    grant.layout.append(std::move(pattern));
  }
  return grant;
}

// It sweeps only when the holders have doubled, so that an open costs the same however many hold the ticket.
void ExportTable::sweep_holders(Export& exported) {
  const auto holders = [&] { return exported.local_holders_.size() + exported.remote_holders_.size(); };
  if (holders() <= 2 * exported.holders_after_sweep_) return;
  const TicketId ticket = exported.credential_.id;
  std::erase_if(exported.local_holders_, [&](const auto& entry) {
    const auto& [page, slot] = entry.first;
    return page->alive() ? !page->counts_in_slot(slot, ticket) : !page->may_be_copying(slot, ticket);
  });
  std::erase_if(exported.remote_holders_, [](const auto& entry) { return entry.second->gone(); });
  exported.holders_after_sweep_ = holders();
}

ExportTable::SharedBuffer ExportTable::share(const ExportMemoryCall& call, TicketProver& scope,
                                             const MemorySharing& sharing, const PeerInfo& peer) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Export> exported = find_valid(call.ticket, scope);
  if (call.buffer_index >= exported->regions_.size()) throw Malformed("no such buffer or transport");
  RegionState& region = *exported->regions_[call.buffer_index];
  const bool allowed = sharing.shares_keys() ? lending_.shares_keys_with(peer)
                                             : peer.local || sharing.maps_remotely(*region.buffer(), peer);
  if (!allowed) throw Error(Fault::no_route, "the owner doesn't lend that memory in this way");
  return {exported, sharing.shares_keys() ? lending_.buffer_for_keys(region, exported->access_, peer) : region.buffer(),
          allows(exported->access_, Access::write)};
}

void ExportTable::withdraw(TicketId ticket, Duration timeout, Exports& retiring) {
  if (auto node = valid_.extract(ticket)) {
    endpoint_.page()->invalidate(ticket);
    node.mapped()->guard.close();
    retiring_.insert(std::move(node));
  }
  const auto found = retiring_.find(ticket);
  if (found == retiring_.end()) return;
  found->second->timeout_ = std::min(found->second->timeout_, timeout);
  retiring.push_back(found->second);
}

Exports ExportTable::withdraw(const Credential& credential, Duration timeout) {
  Exports retiring;
  const std::scoped_lock lock(mutex_);
  if (const auto found = valid_.find(credential.id);
      found != valid_.end() && found->second->credential_.key != credential.key) {
    throw std::invalid_argument("the ticket's key is wrong");
  }
  withdraw(credential.id, timeout, retiring);
  return retiring;
}

Exports ExportTable::withdraw_covering(const RegionState& region, Duration timeout) {
  Exports retiring;
  const std::scoped_lock lock(mutex_);
  if (const auto found = by_region_.find(&region); found != by_region_.end()) {
    for (const TicketId ticket : found->second) withdraw(ticket, timeout, retiring);
  }
  return retiring;
}

Exports ExportTable::withdraw_all(Duration timeout) {
  Exports retiring;
  const std::scoped_lock lock(mutex_);
  std::vector<TicketId> tickets;
  for (const Table* table : {&valid_, &retiring_}) {
    for (const auto& [ticket, exported] : *table) tickets.push_back(ticket);
  }
  for (const TicketId ticket : tickets) withdraw(ticket, timeout, retiring);
  return retiring;
}

Exports ExportTable::retiring() const {
  Exports all;
  const std::scoped_lock lock(mutex_);
  for (const auto& [ticket, exported] : retiring_) all.push_back(exported);
  return all;
}

// A withdrawn ticket gains no holders, so the list stays complete while the table is unlocked.
std::string ExportTable::try_to_retire(Export& exported) {
  const TicketId ticket = exported.credential_.id;
  std::vector<std::shared_ptr<RemoteHolder>> remote;
  std::unique_lock lock(mutex_);
  if (!exported.remote_holders_.empty()) {
    for (const auto& [peer, holder] : exported.remote_holders_) remote.push_back(holder);
    const Duration timeout = exported.timeout_;
    lock.unlock();
    std::erase_if(remote, [&](const auto& holder) { return !holder->fence(ticket, timeout); });
    lock.lock();
    for (const auto& fenced : remote) exported.remote_holders_.erase(&fenced->peer());
  }
  if (exported.retired_) return {};
  std::erase_if(exported.local_holders_, [&](const auto& entry) {
    return !entry.first.page->may_be_copying(entry.first.inflight_slot, ticket);
  });
  if (!exported.local_holders_.empty()) return "peer " + exported.local_holders_.begin()->second;
  if (!exported.remote_holders_.empty()) return "peer " + exported.remote_holders_.begin()->first->label();
  if (!exported.guard.empty()) return "this endpoint";
  retire(exported);
  return {};
}

// The regions are dropped under the lock, so that no thread sees the ticket retired while it still holds a tensor.
void ExportTable::retire(Export& exported) {
  const TicketId ticket = exported.credential_.id;
  for (const auto& region : exported.regions_) {
    const auto found = by_region_.find(region.get());
    if (found != by_region_.end() && found->second.erase(ticket) > 0 && found->second.empty()) by_region_.erase(found);
  }
  exported.regions_.clear();
  if (exported.prior_work_) endpoint_.context().blocking_pool.discard(std::move(exported.prior_work_));
  endpoint_.page()->release_slot(ticket);
  exported.retired_ = true;
  retiring_.erase(ticket);
}

}  // namespace crossdock
