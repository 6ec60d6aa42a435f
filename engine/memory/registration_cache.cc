#include "engine/memory/registration_cache.h"

#include "engine/os/system.h"

namespace crossdock {
namespace {

// Memory is most often freed soon after its last use, so it is checked more often then.
constexpr Duration kRecently = 5s;
constexpr Duration kEarlyInterval = 100ms;
constexpr Duration kLateInterval = 1s;
// After this an entry goes even if its memory is still there, so that an idle endpoint can sleep.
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
    : cap_(idle_bytes_cap),
      dropped_(std::move(dropped)),
      sweeper_(std::make_shared<os::FunctionTask>(blocking_pool, [this] { return sweep(); })) {}

RegistrationCache::Registration::~Registration() {
  if (entry_ && !fork_guard_.inherited()) cache_.release(*entry_, creator_, lingers_);
}

std::shared_ptr<const Buffer> RegistrationCache::Registration::buffer() const { return {entry_, &entry_->buffer}; }

RegistrationCache::Registration RegistrationCache::acquire(const Memory& memory) {
  Buffer wanted{.base = os::address_of(memory.data), .size = memory.nbytes, .place = memory.place};
  wanted.read_only = memory.read_only && !memory.place.on_gpu();
  if (wanted.place.on_gpu()) widen_to_gpu_range(wanted);

  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Entry> entry = wanted.place.on_gpu() ? find_on_gpu(wanted) : find_on_host(wanted);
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

// Looks at one entry only. Missing an outer entry of ordinary memory costs nothing, and no entry starts inside an
// allocation, since it would have been a hit.
std::shared_ptr<RegistrationCache::Entry> RegistrationCache::find_on_host(const Buffer& wanted) const {
  const auto after = host_.upper_bound(wanted.base);
  if (after == host_.begin()) return nullptr;
  const std::shared_ptr<Entry>& entry = std::prev(after)->second;
  const Buffer& buffer = entry->buffer;
  const bool inside = wanted.base + wanted.size <= buffer.base + buffer.size;
  const bool alike = buffer.place == wanted.place && (wanted.read_only || !buffer.read_only);
  return inside && (buffer.mappable() || alike) ? entry : nullptr;
}

std::shared_ptr<RegistrationCache::Entry> RegistrationCache::find_on_gpu(const Buffer& wanted) {
  for (auto [at, end] = gpu_.equal_range(wanted.base); at != end;) {
    std::shared_ptr<Entry> entry = (at++)->second;
    const GpuRange& range = entry->buffer.range;
    if (range.size == wanted.size && range.fingerprint == wanted.range.fingerprint) return entry;
    // Rows of VMM mappings may share a start and both be live. Otherwise the memory was freed and came back.
    if (range.size == wanted.size || range.sharing == GpuSharing::legacy) {
      ++stats_.evictions;
      unindex(*entry);
    }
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

void RegistrationCache::release(Entry& entry, bool creator, bool lingers) {
  const std::scoped_lock lock(mutex_);
  const Buffer& buffer = entry.buffer;
  if (--entry.users > 0) {
    if (creator && !buffer.mappable()) unindex(entry);
  } else if (!entry.indexed) {
    if (buffer.named) dropped_(buffer.id);
  } else if (!lingers || !buffer.place.on_gpu() || buffer.storage) {
    unindex(entry);
  } else {
    entry.idle = idle_.insert(idle_.end(), &entry);
    entry.idle_since = Clock::now();
    if (next_sweep_ - kEarlyInterval > entry.idle_since) {
      next_sweep_ = entry.idle_since + kEarlyInterval;
      sweeper_->wake();
    }
    idle_bytes_ += buffer.size;
    for (; idle_bytes_ > cap_; ++stats_.evictions) unindex(*idle_.front());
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
  (entry.buffer.place.on_gpu() ? gpu_ : host_).erase(position);  // may destroy the entry
}

os::Next RegistrationCache::sweep() {
  const Instant now = Clock::now();
  std::vector<std::shared_ptr<Entry>> stale;  // Outlives the lock, since ending a registration may block.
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
    if (!entry->idle) continue;
    ++stats_.evictions;
    unindex(*entry);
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
