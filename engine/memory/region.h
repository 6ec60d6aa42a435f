#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "engine/memory/access_guard.h"
#include "engine/memory/registration_cache.h"
#include "engine/wire/ticket.h"

namespace crossdock {

struct Core;
struct KeyRange;

/// Owned by its handles, spans, tickets and transfers. Guarded by the endpoint's lock, but for the constants.
struct RegionState {
  /// What keeps the memory alive and registered.
  struct Hold {
    std::shared_ptr<void> keeper;
    RegistrationCache::Registration registration;
    std::shared_ptr<KeyRange> key_range;
  };

  RegionState(std::shared_ptr<Core> endpoint, Memory memory, RegistrationCache::Registration registration);
  /// Runs on any thread, under any of the engine's locks.
  ~RegionState();

  const std::shared_ptr<Core> core;
  const std::uint64_t address;
  const std::uint64_t nbytes;
  const Place place;
  const bool read_only;

  bool borrowed = false;  ///< A bare tensor, which may never be seen again.
  bool closed = false;
  std::unique_ptr<Hold> hold;  ///< Until it is closed and fenced.
  std::unordered_set<TicketId> tickets;
  AccessGuard readers;  ///< Threads that wait for a signal in it.

  Span span(const std::shared_ptr<RegionState>& self) const {
    return {Layout(Pattern::run(address, nbytes)), Span::Sources(self)};
  }
};

/// The regions of an endpoint. These take its lock themselves.
class Regions {
 public:
  explicit Regions(Core& core) : core_(core) {}

  Region add(Memory memory);
  Region allocate(std::uint64_t nbytes, Place place);
  Span borrow(Memory memory);
  /// Allocates for the engine's own use. The result is not listed.
  std::shared_ptr<RegionState> make(std::uint64_t nbytes, Place place);
  void close(const std::shared_ptr<RegionState>& region);
  /// Once nothing can touch any of them.
  void clear();
  /// These two are safe under any lock.
  void unlist(const RegionState& region);
  std::size_t count() const;

 private:
  void prepare(const Place& place);
  std::shared_ptr<RegionState> enter_in_cache(Memory memory);
  Region keep(const std::shared_ptr<RegionState>& region);

  Core& core_;
  mutable std::mutex open_mutex_;
  std::unordered_map<const RegionState*, std::weak_ptr<RegionState>> open_;
};

/// Throws std::invalid_argument unless every region is open, the endpoint's own, and writable if need be.
/// Called under the lock.
void check_regions(const Core& core, const Span::Sources& regions, bool to_be_written);

}  // namespace crossdock
