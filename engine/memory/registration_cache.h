#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "crossdock/endpoint.h"
#include "engine/memory/buffer.h"
#include "engine/os/executor.h"

namespace crossdock {

/// Finds the buffer that holds some memory, so that peers map it and NICs register it only once. Thread-safe.
///
/// A GPU entry is checked against the driver at each hit, and so may outlive its users. A peer's mapping of it keeps
/// the memory from the card even once it is freed, so an idle entry is checked from time to time too. Nothing tells
/// when host pages change under an address, so a host entry is found only while the registration that made it lives.
class RegistrationCache {
  struct Entry;

 public:
  /// One use of an entry.
  class Registration {
   public:
    Registration(RegistrationCache& cache, std::shared_ptr<Entry> entry, bool creator)
        : cache_(cache), entry_(std::move(entry)), creator_(creator) {}
    Registration(Registration&&) = default;
    ~Registration();

    std::shared_ptr<const Buffer> buffer() const;
    /// The user has said that it is done with the memory, so a GPU entry need not stay after its last use.
    void evict_after_use() { lingers_ = false; }

   private:
    RegistrationCache& cache_;
    std::shared_ptr<Entry> entry_;
    bool creator_;
    bool lingers_ = true;
    os::ForkGuard fork_guard_;
  };

  /// `dropped` is told of each named buffer that has gone for good. It must not call the cache.
  RegistrationCache(std::uint64_t idle_bytes_cap, os::Executor& blocking_pool, std::function<void(BufferId)> dropped);

  Registration acquire(const Memory& memory);
  /// For memory that the engine has allocated.
  Registration adopt(Buffer buffer);
  Stats::Cache stats() const;

 private:
  using Index = std::multimap<std::uint64_t, std::shared_ptr<Entry>>;

  struct Entry : std::enable_shared_from_this<Entry> {
    Buffer buffer;
    std::size_t users = 0;
    std::optional<Index::iterator> indexed;
    std::optional<std::list<Entry*>::iterator> idle;
    Instant idle_since;
  };

  std::shared_ptr<Entry> find_on_host(const Buffer& wanted) const;
  std::shared_ptr<Entry> find_on_gpu(const Buffer& wanted);
  std::shared_ptr<Entry> insert(Buffer buffer);
  void release(Entry& entry, bool creator, bool lingers);
  void leave_idle_list(Entry& entry);
  void unindex(Entry& entry);
  os::Next sweep();

  std::uint64_t cap_;
  std::function<void(BufferId)> dropped_;
  mutable std::mutex mutex_;
  Index host_;
  Index gpu_;
  std::list<Entry*> idle_;  ///< The least recently used first.
  std::uint64_t idle_bytes_ = 0;
  std::uint64_t next_id_ = static_cast<std::uint64_t>(BufferId::first_named);
  Stats::Cache stats_;
  std::shared_ptr<os::Task> sweeper_;
  Instant next_sweep_ = kNever;
};

}  // namespace crossdock
