#pragma once

// Regions: the local memory that an endpoint's transfers and tickets refer to.

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "engine/device/staging.h"
#include "engine/memory/access_guard.h"
#include "engine/memory/key_ranges.h"
#include "engine/memory/registration_cache.h"

namespace crossdock {

class RegionTable;

/// What a Region or a borrowed Span refers to. Its handles, spans, tickets and transfers own it. Thread-safe.
class RegionState {
 public:
  RegionState(std::shared_ptr<RegionTable> its_table, Memory memory, RegistrationCache::Registration registration,
              bool is_borrowed);
  /// Runs on any thread, under any of the engine's locks.
  ~RegionState();

  const std::shared_ptr<RegionTable> table;  ///< Keeps the whole endpoint alive.
  const std::uint64_t address;
  const std::uint64_t nbytes;
  const Place place;
  const bool read_only;
  const bool borrowed;  ///< The memory is a bare tensor, which may never be seen again.

  /// No transfer or ticket may start on a closed region. Those that have started keep its memory until `release`.
  bool closed() const { return signal_waiters_.closed(); }
  void mark_closed() { signal_waiters_.close(); }

  /// Lets the thread read a signal word in the region: `release` waits for the result to be dropped. Throws if the
  /// region is closed.
  static AccessGuard::Ref enter(const std::shared_ptr<RegionState>& region);

  /// Returns what keeps the bytes alive. Throws if the region is closed.
  std::shared_ptr<void> keeper() const;

  /// These two may be called only while a transfer or a ticket uses the region, or before it is listed.
  std::shared_ptr<const Buffer> buffer() const { return registered_->registration.buffer(); }
  /// The export table's lock guards the result.
  std::shared_ptr<KeyRange>& key_range() { return registered_->key_range; }

  /// Lets go of the memory of a closed region, once its transfers have ended and its tickets are fenced. The caller
  /// holds no lock, because freeing GPU memory waits for the device.
  void release();
  bool released() const;

 private:
  struct RegisteredMemory {
    std::shared_ptr<void> keeper;
    RegistrationCache::Registration registration;
    std::shared_ptr<KeyRange> key_range;
  };

  AccessGuard signal_waiters_;
  mutable std::mutex mutex_;  ///< Guards the pointer below against `release`.
  std::unique_ptr<RegisteredMemory> registered_;
};

/// The span of all of a region's bytes.
inline Span span_of(const std::shared_ptr<RegionState>& region) {
  return {Layout(Pattern::run(region->address, region->nbytes)), Span::Sources(region)};
}

/// Makes an endpoint's regions, and lists those that the user has registered. Thread-safe.
class RegionTable {
 public:
  /// Ends a region's transfers and tickets, and then releases it. Only the endpoint sees all of those.
  using Closer = std::function<void(const std::shared_ptr<RegionState>&)>;

  RegionTable(RegistrationCache& cache, Staging& staging, os::Executor& blocking_pool, Closer closer);

  /// Names the object that this table is a part of. Each region keeps that object alive.
  void set_endpoint(std::weak_ptr<void> endpoint) { endpoint_ = std::move(endpoint); }

  /// These three may call the GPU driver, so the caller holds no lock. Their results are not listed yet.
  std::shared_ptr<RegionState> adopt(Memory memory);
  std::shared_ptr<RegionState> borrow(Memory memory);
  std::shared_ptr<RegionState> allocate(std::uint64_t nbytes, Place place);

  /// A listed region is counted, and is closed with the endpoint. Throws after `close_all`.
  void list(const std::shared_ptr<RegionState>& region);
  std::size_t count() const;

  void close(const std::shared_ptr<RegionState>& region) const;
  void close_all();

  /// Throws std::invalid_argument unless every region is open, is this table's, and is writable if need be.
  void check(const Span::Sources& regions, bool to_be_written) const;

  const os::ForkGuard& fork_guard() const { return fork_guard_; }

  /// What this process adds to its addresses before it shows them to a holder. The holder can then tell which bytes of
  /// its tickets are the same, or are its own, without learning where they are.
  std::uint64_t address_salt() const { return address_salt_; }

 private:
  friend class RegionState;

  void prepare_gpu(const Place& place);
  std::shared_ptr<RegionState> register_memory(Memory memory, bool borrowed);
  std::shared_ptr<RegionTable> share() { return {std::shared_ptr(endpoint_), this}; }
  void unlist(const RegionState& region);

  const os::ForkGuard fork_guard_;
  const std::uint64_t address_salt_;
  RegistrationCache& cache_;
  Staging& staging_;
  os::Executor& blocking_pool_;
  Closer closer_;
  std::weak_ptr<void> endpoint_;

  mutable std::mutex mutex_;
  std::unordered_map<const RegionState*, std::weak_ptr<RegionState>> listed_;
  bool closed_ = false;
};

}  // namespace crossdock
