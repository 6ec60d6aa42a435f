#include "engine/endpoint/endpoint_parts.h"

#include <algorithm>

#include "engine/os/interruptible_wait.h"

namespace crossdock {
namespace {

// How long closing lets the notifications that were posted just before it go out.
constexpr Duration kLinger = 1s;

bool is_notification_under_way(const PeerTransfer& transfer) {
  if (transfer.stage == PeerTransfer::Stage::notification || transfer.persistent) return true;
  // The thread that ended the last of its prerequisites is about to release it.
  const auto& prerequisites = transfer.request.prerequisites;
  return !prerequisites.empty() &&
         std::ranges::all_of(prerequisites, [](const auto& earlier) { return earlier.first->succeeded(); });
}

}  // namespace

EndpointParts::EndpointParts(const EndpointOptions& options)
    : local_(options),
      cache_(local_.settings().registration_cache_bytes, local_.context().blocking_pool,
             [this](BufferId buffer) { on_buffer_dropped(buffer); }),
      regions_(cache_, local_.context().staging, local_.context().blocking_pool,
               [this](const auto& region) { close_region(region); }),
      exports_(local_, regions_, [this](BufferId buffer) { on_buffer_dropped(buffer); }),
      revoker_(exports_, local_.context().loop),
      initiator_(regions_, local_.context().workers),
      pairings_{local_},
      peers_([this](Incarnation incarnation, const std::string& name, const std::string& address) {
        return make_peer(incarnation, name, address);
      }),
      listener_(pairings_, peers_,
                [this](const TicketProof& proof, TicketProver& scope) { return exports_.key_of(proof, scope); }) {}

std::shared_ptr<EndpointParts> EndpointParts::start(const EndpointOptions& options) {
  auto parts = std::make_shared<EndpointParts>(options);
  parts->regions_.set_endpoint(parts);
  parts->listener_.listen();
  return parts;
}

std::shared_ptr<Pairing> EndpointParts::make_peer(Incarnation incarnation, const std::string& name,
                                                  const std::string& address) {
  const PeerParts::Contexts contexts{
      shared_from_this(), pairings_, {exports_, notifications_, pairings_.limit}, initiator_, channels_};
  // Not by make_shared, or the weak pointers in tables would keep all of a departed peer's memory.
  const std::shared_ptr<PeerParts> peer(new PeerParts(contexts, incarnation, name, address));
  return peer->share(peer->pairing());
}

void EndpointParts::for_each_peer(const std::function<void(PeerParts&)>& function) {
  for (const std::shared_ptr<Pairing>& pairing : peers_.all()) {
    const std::scoped_lock lock(pairing->peer().mutex());
    function(PeerParts::of(pairing->peer()));
  }
}

// The buffer's last user may hold any lock, so the peers are told from the loop.
void EndpointParts::on_buffer_dropped(BufferId buffer) {
  local_.context().loop.post(
      [this, buffer] { for_each_peer([buffer](PeerParts& peer) { peer.served().on_buffer_dropped(buffer); }); });
}

Region EndpointParts::add_region(const std::shared_ptr<RegionState>& region) {
  local_.require_open();
  exports_.add_region(*region);
  regions_.list(region);
  return Region(region);
}

Stats EndpointParts::stats() {
  local_.require_own_process();
  Stats stats{.name = local_.name(), .address = local_.address()};
  initiator_.counters.add_to(stats);
  for (const auto& backend : local_.backends()) {
    stats.transports.try_emplace(std::string(backend->name()));
    backend->add_stats(stats);
  }
  stats.reconnects = pairings_.reconnects;
  stats.connections = pairings_.limit.accepted() + listener_.handshakes();
  for (const auto& pairing : peers_.all()) PeerParts::of(pairing->peer()).add_stats(stats);
  stats.registration_cache = cache_.stats();
  stats.regions = regions_.count();
  stats.tickets = exports_.count();
  stats.queued_notifications = notifications_.count();
  return stats;
}

void EndpointParts::close_region(const std::shared_ptr<RegionState>& region) {
  const Duration timeout = local_.settings().timeout;
  region->mark_closed();
  channels_.on_region_closed(*region);
  const PeerTransfers users = find_users(initiator_.index, region.get());
  const PeerTransfers detached = finish_detached(users, {timeout, true});
  std::vector<Transfer> ending = cancel_all(users, "its region was closed");
  const Transfer fenced = ending.emplace_back(revoker_.fence(exports_.withdraw_covering(*region, timeout), timeout));
  wait_until_ended(ending);
  fenced.wait();
  region->release();
  FailureReports::throw_unseen(detached);
}

PeerTransfers EndpointParts::active_transfers(const std::function<bool(const PeerTransfer&)>& chosen) {
  PeerTransfers transfers;
  for_each_peer([&](PeerParts& peer) {
    for (const auto& transfer : peer.send().active().all()) {
      if (!chosen || chosen(*transfer)) transfers.push_back(transfer);
    }
  });
  std::ranges::stable_sort(transfers, {}, &PeerTransfer::posted);
  return transfers;
}

void EndpointParts::close(CloseTimeout timeout, bool regardless) {
  if (const std::scoped_lock one_closer(stop_mutex_); stopped_) return;
  local_.mark_closed();
  channels_.close_all();
  poll_interruptibly(Duration::max(), [this] {
    bool copying = false;
    for_each_peer([&](PeerParts& peer) { copying |= peer.send().active().has_inline_copies(); });
    return !copying;
  });
  finish_detached(active_transfers(), timeout);
  const PeerTransfers lingering = active_transfers(is_notification_under_way);
  wait_until_ended(std::vector<Transfer>(lingering.begin(), lingering.end()), std::min(kLinger, timeout.duration));

  notifications_.close();
  std::vector<Transfer> ending = cancel_all(active_transfers(), "the endpoint was closed");
  const Transfer fenced =
      ending.emplace_back(revoker_.fence(exports_.withdraw_all(timeout.duration), timeout.duration));
  wait_until_ended(ending);

  // Memory that isn't fenced stays with its export, which keeps these parts alive in turn.
  const InterruptScope uninterrupted(nullptr);
  const std::scoped_lock one_closer(stop_mutex_);
  if (!stopped_ && (!fenced.error() || regardless)) stop();
  fenced.wait();
  regions_.close_all();
  local_.context().staging.clear();
  initiator_.failures.throw_unseen();
}

void EndpointParts::stop() {
  stopped_ = true;
  for_each_peer([](PeerParts& peer) { peer.pairing().say_goodbye(); });
  local_.stop_threads();
  for (const auto& backend : local_.backends()) backend->stop();
  for (const auto& pairing : peers_.all()) PeerParts::of(pairing->peer()).shut_down();
  local_.stop();
  listener_.clear();
  revoker_.stop();
  initiator_.gpu_events->clear();
}

}  // namespace crossdock
