#include "engine/initiator/counters.h"

#include <algorithm>
#include <bit>

namespace crossdock {
namespace {

void add_latency(Stats::Transport& counts, PeerTransfer::Kind kind, Duration taken) {
  Stats::Latency& latency = counts.latency[static_cast<std::size_t>(kind)];
  const auto nanoseconds = static_cast<std::uint64_t>(std::max<Duration::rep>(taken.count(), 1));
  const auto bucket = static_cast<std::size_t>(std::bit_width((nanoseconds - 1) / 2000));
  ++latency.buckets[std::min<std::size_t>(bucket, Stats::Latency::kBounds)];
  latency.nanoseconds += nanoseconds;
}

void add_traffic(Stats::Traffic& traffic, Action action, std::uint64_t nbytes) {
  (action == Action::write ? traffic.bytes_written : traffic.bytes_read) += nbytes;
}

void add_counts(Stats::Transport& total, const Stats::Transport& part) {
  total.bytes_written += part.bytes_written;
  total.bytes_read += part.bytes_read;
  for (std::size_t kind = 0; kind < total.latency.size(); ++kind) {
    auto& buckets = total.latency[kind].buckets;
    std::ranges::transform(buckets, part.latency[kind].buckets, buckets.begin(), std::plus());
    total.latency[kind].nanoseconds += part.latency[kind].nanoseconds;
  }
  for (const auto& [fault, count] : part.failures) total.failures[fault] += count;
  total.failovers += part.failovers;
  total.route_cache.hits += part.route_cache.hits;
  total.route_cache.misses += part.route_cache.misses;
  total.compression.bytes += part.compression.bytes;
  total.compression.saved_bytes += part.compression.saved_bytes;
}

}  // namespace

Stats::Transport& CounterShard::of(std::string_view transport) {
  const auto found = transports_.find(transport);
  return found != transports_.end() ? found->second : transports_[std::string(transport)];
}

void CounterShard::count_end(const PeerTransfer& transfer) noexcept try {
  const Instant now = Clock::now();
  const std::scoped_lock lock(mutex_);
  ++(transfer.error() ? failed_ : succeeded_);
  Stats::Transport& counts = of(transfer.transport());
  if (transfer.error()) {
    ++counts.failures[transfer.error()->fault()];
    return;
  }
  add_latency(counts, transfer.kind, now - transfer.began);
  for (const auto& part : transfer.sub_transfers) {
    if (part->action == Action::atomic) continue;
    add_traffic(of(part->link->transport()), part->action, part->nbytes() - part->rerouted);
  }
} catch (const std::exception&) {
  return;
}

void CounterShard::count_inline_copy(std::string_view transport, Action action, std::uint64_t nbytes, Duration taken) {
  const std::scoped_lock lock(mutex_);
  Stats::Transport& counts = of(transport);
  ++inline_copies_;
  add_latency(counts, action == Action::write ? PeerTransfer::Kind::write : PeerTransfer::Kind::read, taken);
  add_traffic(counts, action, nbytes);
}

void CounterShard::count_failover(const std::vector<std::string_view>& transports) {
  const std::scoped_lock lock(mutex_);
  ++failovers_;
  for (const std::string_view transport : transports) ++of(transport).failovers;
}

void CounterShard::count_route_lookup(std::string_view transport, bool hit) {
  const std::scoped_lock lock(mutex_);
  Stats::Lookups& lookups = of(transport).route_cache;
  ++(hit ? lookups.hits : lookups.misses);
}

void CounterShard::count_compression(std::string_view transport, std::uint64_t bytes, std::uint64_t saved_bytes) {
  const std::scoped_lock lock(mutex_);
  Stats::Compression& counts = of(transport).compression;
  counts.bytes += bytes;
  counts.saved_bytes += saved_bytes;
}

void CounterShard::add_to(Stats& stats) const {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t started = started_.load(std::memory_order_relaxed);
  stats.transfers.started += started + inline_copies_;
  stats.transfers.succeeded += succeeded_ + inline_copies_;
  stats.transfers.failed += failed_;
  stats.transfers.active += started - succeeded_ - failed_;
  stats.failovers += failovers_;
  for (const auto& [transport, counts] : transports_) add_counts(stats.transports[transport], counts);
}

}  // namespace crossdock
