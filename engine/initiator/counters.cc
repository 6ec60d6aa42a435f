#include "engine/initiator/counters.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "engine/initiator/peer_transfer.h"

namespace crossdock {
namespace {

struct Listing {
  std::mutex mutex;
  std::vector<const Endpoint*> endpoints;
};

// Never destroyed: an endpoint may be closed at exit. A forked child starts with none.
Listing& listing() {
  static Listing* all = [] {
    pthread_atfork(nullptr, nullptr, [] { all = new Listing; });
    return new Listing;
  }();
  return *all;
}

void add(Stats::Latency& latency, Duration taken) {
  const auto nanoseconds = static_cast<std::uint64_t>(std::max<Duration::rep>(taken.count(), 1));
  ++latency.buckets[std::min<std::size_t>(std::bit_width((nanoseconds - 1) / 2000), Stats::Latency::kBounds)];
  latency.nanoseconds += nanoseconds;
}

// The first that carried any of it, or else the last that was tried.
std::string_view transport_of(const TransferState& operation) {
  if (!operation.ways.empty()) return operation.ways.front().first;
  return operation.sub_transfers.empty() ? "none" : operation.sub_transfers.back()->link->transport();
}

}  // namespace

Stats::Transport& Counters::of(std::string_view transport) {
  const auto found = transports_.find(transport);
  return found != transports_.end() ? found->second : transports_[std::string(transport)];
}

void Counters::record(const TransferState& operation) noexcept try {
  if (operation.kind == TransferState::Kind::revoke) return;
  Stats::Transport& first = of(transport_of(operation));
  if (operation.error) {
    ++first.failures[operation.error->fault()];
    return;
  }
  add(first.latency[static_cast<std::size_t>(operation.kind)], Clock::now() - operation.began);
  for (const auto& sub_transfer : operation.sub_transfers) {
    if (sub_transfer->action == Action::atomic) continue;
    Stats::Traffic& traffic = of(sub_transfer->link->transport());
    (sub_transfer->action == Action::write ? traffic.bytes_written : traffic.bytes_read) +=
        sub_transfer->nbytes() - sub_transfer->stranded;
  }
} catch (const std::bad_alloc&) {
  return;
}

void Counters::count(Stats& stats) const {
  stats.transports = transports_;
  stats.failovers = failovers_;
}

void list_endpoint(const Endpoint& endpoint) {
  const std::scoped_lock lock(listing().mutex);
  listing().endpoints.push_back(&endpoint);
}

void unlist_endpoint(const Endpoint& endpoint) {
  const std::scoped_lock lock(listing().mutex);
  std::erase(listing().endpoints, &endpoint);
}

std::vector<Stats> all_stats() {
  const std::scoped_lock lock(listing().mutex);
  std::vector<Stats> all;
  for (const Endpoint* endpoint : listing().endpoints) {
    if (!endpoint->closed()) all.push_back(endpoint->stats());
  }
  return all;
}

}  // namespace crossdock
