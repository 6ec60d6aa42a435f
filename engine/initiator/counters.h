#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "crossdock/stats.h"
#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// The counters of some of an endpoint's peers. Thread-safe, with a leaf lock.
class alignas(128) CounterShard {
 public:
  void count_start() { started_.fetch_add(1, std::memory_order_relaxed); }
  /// For a transfer whose outcome is known. Without memory, it goes uncounted by its transport.
  void count_end(const PeerTransfer& transfer) noexcept;
  /// For a transfer that the posting thread has both started and ended.
  void count_inline_copy(std::string_view transport, Action action, std::uint64_t nbytes, Duration taken);

  void count_failover(const std::vector<std::string_view>& transports);
  void count_route_lookup(std::string_view transport, bool hit);
  void count_compression(std::string_view transport, std::uint64_t bytes, std::uint64_t saved_bytes);

  void add_to(Stats& stats) const;

 private:
  Stats::Transport& of(std::string_view transport);

  mutable std::mutex mutex_;
  std::atomic<std::uint64_t> started_ = 0;
  std::uint64_t inline_copies_ = 0;
  std::uint64_t succeeded_ = 0;
  std::uint64_t failed_ = 0;
  std::uint64_t failovers_ = 0;
  decltype(Stats::transports) transports_;
};

/// An endpoint's counters. Peers are dealt out among shards, so that transfers to different peers seldom contend, and
/// the counts outlive the peers. Thread-safe.
class Counters {
 public:
  CounterShard& shard_for_new_peer() { return shards_[next_shard_++ % shards_.size()]; }

  void add_to(Stats& stats) const {
    for (const CounterShard& shard : shards_) shard.add_to(stats);
  }

 private:
  std::array<CounterShard, 64> shards_;
  std::atomic<std::size_t> next_shard_ = 0;
};

}  // namespace crossdock
