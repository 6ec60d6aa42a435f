#include "engine/initiator/inline_copy.h"

#include "engine/os/cursor.h"

namespace crossdock {
namespace {

bool copy_through(const TicketRoute& route, Action action, const Pattern& local, const Pattern& remote) {
  const Cursor there(route.located, remote.base);
  InflightCount& inflight = *route.inflight;
  if (there.left() < local.size || !inflight.try_enter()) return false;
  // If the owner has gone meanwhile, nothing arrived.
  const bool copied =
      route.only_link->copy_run(action, local.base, there.address(), local.size, inflight) && inflight.owner_lives();
  inflight.leave();
  return copied;
}

template <class Source>
bool is_one_run(const BasicSpan<Source>& span) {
  return span.layout().runs() == 1 && span.sources().size() == 1;
}

}  // namespace

std::shared_ptr<const TicketRoute> InlineCopier::admit(Action action, const RegionState& region, const Pattern& local,
                                                       const RemoteState& remote) {
  if (remote.closed || remote.denied || !remote.grant || failover_.down() != 0) return nullptr;
  const auto* route = RouteTable::known_route(remote, region.place, 0);
  if (!route || !(*route)->only_link || !(*route)->only_link->copies_runs()) return nullptr;

  const bool writes = action == Action::write;
  if (!allows(remote.grant->access, writes ? Access::write : Access::read)) return nullptr;
  if (writes ? !failover_.writes_settled() : region.read_only) return nullptr;
  const std::uint64_t address = local.base + regions_.address_salt();
  if (remote.salted->may_overlap(address, address + local.size)) return nullptr;

  active_.announce();
  return region.closed() || pairing_.endpoint().closed() ? nullptr : *route;
}

std::shared_ptr<TransferState> InlineCopier::try_copy(Action action, const Span& local, const RemoteSpan& remote) {
  if (local.nbytes() > kInlineBytes || !is_one_run(local) || !is_one_run(remote)) return nullptr;
  const RegionState& region = *local.sources().front();
  if (region.table.get() != &regions_ || region.place.on_gpu()) return nullptr;
  const Pattern& here = local.layout().patterns().front();
  const ActiveTransfers::InlineCopy copy{&region, remote.sources().front().get()};
  const Instant began = Clock::now();

  std::unique_lock lock(pairing_.peer().mutex());
  const std::shared_ptr<const TicketRoute> route = admit(action, region, here, *copy.remote);
  if (!route) return nullptr;
  active_.add(copy);
  lock.unlock();
  const bool copied = copy_through(*route, action, here, remote.layout().patterns().front());
  lock.lock();
  active_.remove(copy);
  lock.unlock();
  if (!copied) return nullptr;

  const Link& link = *route->only_link;
  counters_.count_inline_copy(link.transport(), action, here.size, Clock::now() - began);
  return std::make_shared<TransferState>(here.size, TransferState::Path{link.transport(), link.path()});
}

}  // namespace crossdock
