#pragma once

// The registration cache, which maps addresses to buffers.

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/memory/buffer.h"
#include "engine/os/executor.h"

namespace crossdock {

/// Finds the buffer that holds some memory, so that peers map the memory, and NICs register it, only once. Thread-safe.
///
/// A GPU entry is checked against the driver at each hit, so it may stay after its last user. An idle entry is also
/// checked from time to time, because a peer's mapping keeps freed memory from returning to the GPU.
///
/// Nothing reports that the host pages at an address have changed. A host entry can therefore be found only while the
/// registration that created it lives.
class RegistrationCache {
  struct Entry;

 public:
  /// One use of an entry. It may be destroyed under any of the engine's locks.
  class Registration {
   public:
    Registration(RegistrationCache& cache, std::shared_ptr<Entry> entry, bool creator)
        : cache_(cache), entry_(std::move(entry)), creator_(creator) {}
    Registration(Registration&&) = default;
    ~Registration();

    std::shared_ptr<const Buffer> buffer() const;
    /// The user has said that it is done with the memory, so a GPU entry need not stay after its last use.
    void evict_after_use() { may_stay_idle_ = false; }
    /// Whether the keeper is that of the engine's own allocation, which this registration keeps alive anyway.
    bool shares_storage_with(const std::shared_ptr<void>& keeper) const;

   private:
    RegistrationCache& cache_;
    std::shared_ptr<Entry> entry_;
    bool creator_;
    bool may_stay_idle_ = true;
    os::ForkGuard fork_guard_;
  };

  /// `dropped` is called for each buffer that has gone for good, if a holder knows its id. It runs under the cache's
  /// lock, so it must not call the cache.
  RegistrationCache(std::uint64_t idle_bytes_cap, os::Executor& blocking_pool, std::function<void(BufferId)> dropped);

  /// May call the GPU driver, so the caller holds no lock. The same goes for `adopt`.
  Registration acquire(const Memory& memory);
  /// Adds memory that the engine has allocated.
  Registration adopt(Buffer buffer);
  Stats::Cache stats() const;

 private:
  using Index = std::multimap<std::uint64_t, std::shared_ptr<Entry>>;

  struct Entry : std::enable_shared_from_this<Entry> {
    Buffer buffer;
    std::size_t users = 0;
    std::optional<Index::iterator> indexed;           ///< Set while lookups can find the entry.
    std::optional<std::list<Entry*>::iterator> idle;  ///< Set while the entry is indexed and has no users.
    Instant idle_since;
  };

  /// Entries that were evicted under the lock, to be destroyed after it. That may deregister their memory.
  using Evicted = std::vector<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> find_on_host(const Buffer& wanted) const;
  std::shared_ptr<Entry> find_on_gpu(const Buffer& wanted, Evicted& evicted);
  std::shared_ptr<Entry> insert(Buffer buffer);
  void release(std::shared_ptr<Entry> used, bool creator, bool may_stay_idle);
  void leave_idle_list(Entry& entry);
  /// The caller holds a reference to the entry.
  void unindex(Entry& entry);
  void evict(Entry& entry, Evicted& evicted);
  os::Next sweep();

  std::uint64_t idle_bytes_cap_;
  os::Executor& blocking_pool_;
  std::function<void(BufferId)> dropped_;
  mutable std::mutex mutex_;
  Index host_;
  Index gpu_;
  std::list<Entry*> idle_;  ///< The least recently used entry comes first.
  std::uint64_t idle_bytes_ = 0;
  std::uint64_t next_id_ = static_cast<std::uint64_t>(BufferId::first_named);
  Stats::Cache stats_;
  std::shared_ptr<os::Task> sweeper_;
  Instant next_sweep_ = kNever;
};

}  // namespace crossdock
