#pragma once

#include <string_view>

#include "crossdock/endpoint.h"

namespace crossdock {

struct TransferState;

/// An endpoint's counters by transport. Guarded by its lock.
class Counters {
 public:
  Stats::Transport& of(std::string_view transport);
  /// For a transfer whose outcome is known. Without memory, it goes uncounted.
  void record(const TransferState& operation) noexcept;
  void count_failover() { ++failovers_; }
  void count(Stats& stats) const;

 private:
  decltype(Stats::transports) transports_;
  std::uint64_t failovers_ = 0;
};

/// Which endpoints `all_stats` reports. Not under an endpoint's lock.
void list_endpoint(const Endpoint& endpoint);
void unlist_endpoint(const Endpoint& endpoint);

}  // namespace crossdock
