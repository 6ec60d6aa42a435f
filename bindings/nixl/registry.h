#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "bindings/nixl/ranges.h"
#include "crossdock/endpoint.h"

namespace crossdock::nixl {

/// A range of this agent's memory, however often it has been registered.
struct Registered {
  Range range;
  Region region;
  std::string ticket;
  std::uint64_t serial;  ///< Shared with `Opened`: a later one is higher.
  std::atomic<bool> dropped = false;
};

/// Memory that any agent has, as a target. Descriptors name it by its owner's addresses.
struct Opened {
  Range range;
  Remote remote;
  std::string agent;
  std::uint64_t serial;
  std::atomic<bool> dropped = false;  ///< Unloaded, or found to be revoked.
};

/// The memory that an agent has registered and loaded. Every call is thread-safe.
///
/// NIXL's core may give a handle back twice, and prepared lists keep theirs past a deregistration. So a handle is a
/// number that is never used again, and not an address.
class Registry {
 public:
  Metadata* add(Endpoint& endpoint, const Range& range);
  /// Returns the regions that the caller must close: those that no registration covers any longer.
  [[nodiscard]] std::vector<Region> remove(const Metadata* handle);
  /// Null once its region has been given out to be closed.
  std::shared_ptr<Registered> registered(const Metadata* handle) const;

  Metadata* load(const std::string& agent, const Range& range, const Remote& remote);
  void unload(const Metadata* handle);
  /// Null once it has been unloaded.
  std::shared_ptr<Opened> opened(const Metadata* handle) const;

  /// The highest serial so far.
  std::uint64_t newest() const { return serials_; }
  /// Any that covers the range, has not been dropped, and is no later than `newest`; or null.
  std::shared_ptr<Registered> registered_over(const Range& range, std::uint64_t newest) const;
  std::shared_ptr<Opened> opened_over(const std::string& agent, const Range& range, std::uint64_t newest) const;
  /// Whether another of its agent's ranges shares a byte with it.
  bool has_overlap(const Opened& target) const;

 private:
  struct Entry {
    Range range;
    std::shared_ptr<Registered> registered;
    std::size_t count = 0;  ///< Registrations less deregistrations.
    /// Those that the core still lists. Told to deregister a range twice at once, it passes the first of them twice and
    /// keeps the second.
    std::set<std::uint64_t> handles;
    std::uint32_t issued = 0;
  };

  bool is_covered(const Range& range) const;
  void retire(std::uint64_t id, std::vector<Region>& closing);

  mutable std::mutex mutex_;
  std::atomic<std::uint64_t> serials_ = 0;
  std::unordered_map<std::uint64_t, Entry> entries_;
  std::map<Range, std::uint64_t> entry_ids_;
  RangeIndex open_entries_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Opened>> targets_;
  std::unordered_map<std::string, RangeIndex> targets_by_agent_;
};

}  // namespace crossdock::nixl
