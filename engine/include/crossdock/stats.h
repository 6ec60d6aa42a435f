#pragma once

// The counters that an endpoint keeps.

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "crossdock/api.h"
#include "crossdock/error.h"

namespace crossdock {

/// An endpoint's counters. They count the transfers that the endpoint has posted, and not what peers have done to its
/// memory.
struct Stats {
  struct Transfers {
    std::uint64_t started = 0, succeeded = 0, failed = 0, active = 0;
  };
  struct Traffic {
    std::uint64_t bytes_written = 0, bytes_read = 0;
  };
  /// A histogram of how long successful transfers took, from when they were free to start.
  struct Latency {
    static constexpr std::size_t kBounds = 24;

    /// Bucket `i` counts the transfers that took at most `2 << i` microseconds, and that no earlier bucket counts. The
    /// last bucket counts the rest.
    std::array<std::uint64_t, kBounds + 1> buckets{};
    std::uint64_t nanoseconds = 0;
  };
  struct Lookups {
    std::uint64_t hits = 0, misses = 0;
  };
  /// Of the slices that have travelled compressed: their own length, and how much less was sent.
  struct Compression {
    std::uint64_t bytes = 0, saved_bytes = 0;
  };
  struct Transport : Traffic {
    static constexpr std::array kOperations = {"write", "read", "fetch_add", "compare_swap", "notify"};

    std::array<Latency, kOperations.size()> latency{};
    std::map<Fault, std::uint64_t> failures;
    std::uint64_t failovers = 0;
    /// A hit is a ticket whose memory was already mapped, or whose keys were known, from an earlier ticket.
    Lookups route_cache;
    Compression compression;
  };
  struct Cache {
    std::uint64_t hits = 0, misses = 0, evictions = 0, entries = 0, bytes = 0;
  };

  std::string name;
  std::string address;
  Transfers transfers;
  /// By name. Transfers that never had a route count under "none".
  std::map<std::string, Transport, std::less<>> transports;
  std::map<std::string, Traffic, std::less<>> rdma_ports;  ///< The bytes that each port has moved one-sidedly.
  Cache registration_cache;
  std::uint64_t peers = 0, connections = 0, regions = 0, tickets = 0, mappings = 0;
  std::uint64_t queued_notifications = 0, reconnects = 0, failovers = 0;
};

/// Returns the counters of each open endpoint of this process, including those inside expert groups and NIXL agents.
CROSSDOCK_API std::vector<Stats> all_stats();

}  // namespace crossdock
