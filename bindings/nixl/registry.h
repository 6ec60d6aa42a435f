#pragma once

// Tracks the memory that a NIXL agent has registered, and the memory of other agents that it has loaded.

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "bindings/nixl/ranges.h"
#include "crossdock/endpoint.h"

namespace crossdock::nixl {

/// A range of this agent's memory. All registrations of the same range share one LocalRange.
struct LocalRange {
  Range range;
  Region region;
  std::string ticket;
  std::uint64_t serial = 0;  ///< Orders local and remote ranges by age. A newer range has a higher serial.
  std::atomic<bool> dropped = false;
};

/// A range whose ticket has been opened. Its owner may be this agent. Descriptors use the owner's addresses.
struct RemoteRange {
  Range range;
  Remote remote;
  std::string agent;
  std::uint64_t serial;
  std::atomic<bool> dropped = false;  ///< Set once the range is unloaded, or is found to be revoked.
};

/// NIXL may give a handle back twice, and its prepared lists keep their handles after a deregistration. So a handle is
/// a number that is never reused, and not an address. Every call is thread-safe.
class Registry {
 public:
  Metadata* add(Endpoint& endpoint, const Range& range);
  /// Returns the regions that the caller must close: those that no registration covers any longer.
  [[nodiscard]] std::vector<Region> remove(const Metadata* handle);
  /// Returns null once `remove` has returned the range's region.
  std::shared_ptr<LocalRange> local_range(const Metadata* handle) const;

  Metadata* load(const std::string& agent, const Range& range, const Remote& remote);
  void unload(const Metadata* handle);
  /// Returns null once the range has been unloaded.
  std::shared_ptr<RemoteRange> remote_range(const Metadata* handle) const;

  /// Returns the highest serial so far.
  std::uint64_t newest() const { return serials_; }
  /// These return a range that covers `range`, has not been dropped, and has a serial of at most `newest`; or null.
  std::shared_ptr<LocalRange> local_range_covering(const Range& range, std::uint64_t newest) const;
  std::shared_ptr<RemoteRange> remote_range_covering(const std::string& agent, const Range& range,
                                                     std::uint64_t newest) const;
  /// Returns whether the target shares a byte with another range of the same agent.
  bool has_overlap(const RemoteRange& target) const;

 private:
  struct Entry {
    Range range;
    std::shared_ptr<LocalRange> registered;
    std::size_t count = 0;  ///< Registrations minus deregistrations.
    /// The handles that NIXL still lists. When one call deregisters a range twice, NIXL passes the first handle twice
    /// and keeps the second.
    std::set<std::uint64_t> handles;
    std::uint32_t issued = 0;
  };

  /// Returns a new handle for the range. If the range has no region, takes `made`, or returns null if `made` is null.
  Metadata* add_handle(const Range& range, std::shared_ptr<LocalRange>& made);
  bool is_covered(const Range& range) const;
  void close_if_unused(std::uint64_t id, std::vector<Region>& closing);

  mutable std::mutex mutex_;
  std::atomic<std::uint64_t> serials_ = 0;
  std::unordered_map<std::uint64_t, Entry> entries_;
  std::map<Range, std::uint64_t> entry_ids_;
  RangeIndex open_entries_;
  std::unordered_map<std::uint64_t, std::shared_ptr<RemoteRange>> targets_;
  std::unordered_map<std::string, RangeIndex> targets_by_agent_;
};

}  // namespace crossdock::nixl
