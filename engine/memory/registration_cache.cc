#include "engine/memory/registration_cache.h"

#include "engine/os/system.h"

namespace crossdock {
namespace {

// Memory is most often freed soon after its last use, so an entry that has just become idle is checked more often.
constexpr Duration kRecently = 5s;
constexpr Duration kEarlyInterval = 100ms;
constexpr Duration kLateInterval = 1s;
// After this time an idle entry is evicted even if its memory is still allocated, so that an idle endpoint can sleep.
constexpr Duration kLongestIdle = 60s;

bool is_freed(const GpuRange& range) {
  try {
    return gpu().inspect(range.device, range.base, range.size).fingerprint != range.fingerprint;
  } catch (const std::exception&) {
    return true;
  }
}

void widen_to_gpu_range(Buffer& buffer) {
  buffer.range = gpu().inspect(buffer.place.device, buffer.base, buffer.size);
  buffer.base = buffer.range.base;
  buffer.size = buffer.range.size;
}

}  // namespace

RegistrationCache::RegistrationCache(std::uint64_t idle_bytes_cap, os::Executor& blocking_pool,
                                     std::function<void(BufferId)> dropped)
    : idle_bytes_cap_(idle_bytes_cap),
      blocking_pool_(blocking_pool),
      dropped_(std::move(dropped)),
      sweeper_(std::make_shared<os::FunctionTask>(blocking_pool, [this] { return sweep(); })) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
RegistrationCache::Registration::~Registration() {
  if (entry_ && !fork_guard_.inherited()) cache_.release(std::move(entry_), creator_, may_stay_idle_);
}

std::shared_ptr<const Buffer> RegistrationCache::Registration::buffer() const { return {entry_, &entry_->buffer}; }

bool RegistrationCache::Registration::shares_storage_with(const std::shared_ptr<void>& keeper) const {
  const std::shared_ptr<void>& storage = entry_->buffer.storage;
  return !storage.owner_before(keeper) && !keeper.owner_before(storage);
}

RegistrationCache::Registration RegistrationCache::acquire(const Memory& memory) {
  Buffer wanted{.base = os::address_of(memory.data), .size = memory.nbytes, .place = memory.place};
  wanted.read_only = memory.read_only && !memory.place.on_gpu();
  if (wanted.place.on_gpu()) widen_to_gpu_range(wanted);

  Evicted evicted;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Entry> entry = wanted.place.on_gpu() ? find_on_gpu(wanted, evicted) : find_on_host(wanted);
  const bool creator = !entry;
  ++(creator ? stats_.misses : stats_.hits);
  if (creator) entry = insert(std::move(wanted));
  leave_idle_list(*entry);
  ++entry->users;
  return {*this, std::move(entry), creator};
}

RegistrationCache::Registration RegistrationCache::adopt(Buffer buffer) {
  if (buffer.place.on_gpu()) widen_to_gpu_range(buffer);
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Entry> entry = insert(std::move(buffer));
  ++entry->users;
  return {*this, std::move(entry), true};
}

// Only the entry that starts nearest is examined. Missing a larger entry of ordinary memory costs nothing. An
// allocation is never missed, because memory inside it is always a hit, and so never gets an entry of its own.
std::shared_ptr<RegistrationCache::Entry> RegistrationCache::find_on_host(const Buffer& wanted) const {
  const auto after = host_.upper_bound(wanted.base);
  if (after == host_.begin()) return nullptr;
  const std::shared_ptr<Entry>& entry = std::prev(after)->second;
  const Buffer& buffer = entry->buffer;
  const bool inside = wanted.base + wanted.size <= buffer.base + buffer.size;
  const bool alike = buffer.place == wanted.place && (wanted.read_only || !buffer.read_only);
  return inside && (buffer.mappable() || alike) ? entry : nullptr;
}

std::shared_ptr<RegistrationCache::Entry> RegistrationCache::find_on_gpu(const Buffer& wanted, Evicted& evicted) {
  for (auto [at, end] = gpu_.equal_range(wanted.base); at != end;) {
    std::shared_ptr<Entry> entry = (at++)->second;
    const GpuRange& range = entry->buffer.range;
    if (range.size == wanted.size && range.fingerprint == wanted.range.fingerprint) return entry;
    // Two ranges of VMM mappings may start at one address and both be live. Any other mismatch means that the memory
    // was freed, and its address reused.
    if (range.size == wanted.size || range.sharing == GpuSharing::legacy) evict(*entry, evicted);
  }
  return nullptr;
}

std::shared_ptr<RegistrationCache::Entry> RegistrationCache::insert(Buffer buffer) {
  buffer.id = BufferId{next_id_++};
  auto entry = std::make_shared<Entry>();
  entry->buffer = std::move(buffer);
  entry->indexed = (entry->buffer.place.on_gpu() ? gpu_ : host_).emplace(entry->buffer.base, entry);
  ++stats_.entries;
  stats_.bytes += entry->buffer.size;
  return entry;
}

void RegistrationCache::release(std::shared_ptr<Entry> used, bool creator, bool may_stay_idle) {
  Evicted evicted;
  std::unique_lock lock(mutex_);
  Entry& entry = *used;
  const Buffer& buffer = entry.buffer;
  if (--entry.users > 0) {
    if (creator && !buffer.mappable()) unindex(entry);
    used.reset();  // Dropped under the lock, while another user is sure to hold the entry.
  } else if (!entry.indexed) {
    if (buffer.named) dropped_(buffer.id);
  } else if (!may_stay_idle || !buffer.place.on_gpu() || buffer.storage) {
    unindex(entry);
    lock.unlock();
    // A bare tensor has outlived the region that allocated its memory. Freeing that memory may wait for the device, and
    // the caller may hold a peer's lock.
    if (buffer.storage && !creator && may_stay_idle) blocking_pool_.post([freed = std::move(used)] {});
  } else {
    entry.idle = idle_.insert(idle_.end(), &entry);
    entry.idle_since = Clock::now();
    if (next_sweep_ - kEarlyInterval > entry.idle_since) {
      next_sweep_ = entry.idle_since + kEarlyInterval;
      sweeper_->wake();
    }
    idle_bytes_ += buffer.size;
    while (idle_bytes_ > idle_bytes_cap_) evict(*idle_.front(), evicted);
  }
}

void RegistrationCache::leave_idle_list(Entry& entry) {
  if (!entry.idle) return;
  idle_.erase(*entry.idle);
  entry.idle.reset();
  idle_bytes_ -= entry.buffer.size;
}

void RegistrationCache::unindex(Entry& entry) {
  if (!entry.indexed) return;
  const Index::iterator position = *entry.indexed;
  entry.indexed.reset();
  leave_idle_list(entry);
  --stats_.entries;
  stats_.bytes -= entry.buffer.size;
  if (entry.users == 0 && entry.buffer.named) dropped_(entry.buffer.id);
  (entry.buffer.place.on_gpu() ? gpu_ : host_).erase(position);
}

void RegistrationCache::evict(Entry& entry, Evicted& evicted) {
  evicted.push_back(entry.shared_from_this());
  ++stats_.evictions;
  unindex(entry);
}

os::Next RegistrationCache::sweep() {
  const Instant now = Clock::now();
  std::vector<std::shared_ptr<Entry>> stale;
  Evicted evicted;
  std::unique_lock lock(mutex_);
  if (now < next_sweep_) return os::Next::at(next_sweep_);
  for (Entry* entry : idle_) stale.push_back(entry->shared_from_this());
  lock.unlock();
  std::erase_if(stale, [](const auto& entry) { return !is_freed(entry->buffer.range); });

  lock.lock();
  for (auto oldest = idle_.begin(); oldest != idle_.end() && now - (*oldest)->idle_since > kLongestIdle; ++oldest) {
    stale.push_back((*oldest)->shared_from_this());
  }
  for (const auto& entry : stale) {
    if (entry->idle) evict(*entry, evicted);
  }
  const bool recent = !idle_.empty() && now - idle_.back()->idle_since < kRecently;
  next_sweep_ = idle_.empty() ? kNever : Clock::now() + (recent ? kEarlyInterval : kLateInterval);
  return os::Next::at(next_sweep_);
}

Stats::Cache RegistrationCache::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

}  // namespace crossdock
