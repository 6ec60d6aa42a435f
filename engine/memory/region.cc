#include "engine/memory/region.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>
#include <thread>

#include "engine/os/mutex.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

std::invalid_argument closed_region() { return std::invalid_argument("the region is closed"); }

std::uint64_t make_address_salt() {
  static const auto seed = os::random<std::uint64_t>();
  // A forked child has its parent's seed, and has the same addresses for other memory.
  const std::uint64_t mixed = (seed + static_cast<std::uint64_t>(getpid())) * 0x9e3779b97f4a7c15;
  return mixed >> 16 << 12;
}

}  // namespace

RegionState::RegionState(std::shared_ptr<RegionTable> its_table, Memory memory,
                         RegistrationCache::Registration registration, bool is_borrowed)
    : table(std::move(its_table)),
      address(os::address_of(memory.data)),
      nbytes(memory.nbytes),
      place(registration.buffer()->place),
      read_only(memory.read_only),
      borrowed(is_borrowed),
      registered_(std::make_unique<RegisteredMemory>(std::move(memory.keeper), std::move(registration))) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
RegionState::~RegionState() {
  if (!registered_ || borrowed || table->fork_guard_.inherited()) return;
  table->unlist(*this);
  // Freeing an allocation may wait for the device.
  if (buffer()->storage) table->blocking_pool_.discard(std::move(registered_));
}

AccessGuard::Ref RegionState::enter(const std::shared_ptr<RegionState>& region) {
  AccessGuard::Ref access = AccessGuard::enter({region, &region->signal_waiters_});
  if (!access) throw closed_region();
  return access;
}

std::shared_ptr<void> RegionState::keeper() const {
  const std::scoped_lock lock(mutex_);
  if (closed()) throw closed_region();
  return registered_->keeper;
}

void RegionState::release() {
  os::assert_no_lock_held();
  while (!signal_waiters_.empty()) std::this_thread::sleep_for(1ms);
  std::unique_lock lock(mutex_);
  const std::unique_ptr<RegisteredMemory> dropped = std::move(registered_);
  lock.unlock();
  if (dropped) dropped->registration.evict_after_use();
  table->unlist(*this);
}

bool RegionState::released() const {
  const std::scoped_lock lock(mutex_);
  return !registered_;
}

RegionTable::RegionTable(RegistrationCache& cache, Staging& staging, os::Executor& blocking_pool, Closer closer)
    : address_salt_(make_address_salt()),
      cache_(cache),
      staging_(staging),
      blocking_pool_(blocking_pool),
      closer_(std::move(closer)) {}

void RegionTable::prepare_gpu(const Place& place) {
  if (place.kind == MemoryKind::host) return;
  if (!place.on_gpu()) {
    gpu().prepare(std::max(gpu().prepared_device(), 0));
    return;
  }
  if (place.device < 0 || place.device >= std::ssize(gpu().devices())) {
    throw std::invalid_argument(
        fmt::format("there is no {}: this process sees {} GPUs", place.name(), gpu().devices().size()));
  }
  gpu().prepare(place.device);
  staging_.prepare(place.device);
}

std::shared_ptr<RegionState> RegionTable::register_memory(Memory memory, bool borrowed) {
  os::assert_no_lock_held();
  if (memory.nbytes == 0) memory.place = {};  // Empty memory has no address to ask a driver about.
  if (memory.nbytes > 0 && !memory.data) throw std::invalid_argument("the memory's address is null");
  prepare_gpu(memory.place);
  RegistrationCache::Registration registration = cache_.acquire(memory);
  // The cache sees to it that an allocation isn't freed under a lock, so the keeper must not be its last owner.
  if (borrowed && registration.shares_storage_with(memory.keeper)) memory.keeper.reset();
  return std::make_shared<RegionState>(share(), std::move(memory), std::move(registration), borrowed);
}

std::shared_ptr<RegionState> RegionTable::adopt(Memory memory) { return register_memory(std::move(memory), false); }

std::shared_ptr<RegionState> RegionTable::borrow(Memory memory) { return register_memory(std::move(memory), true); }

std::shared_ptr<RegionState> RegionTable::allocate(std::uint64_t nbytes, Place place) {
  os::assert_no_lock_held();
  if ((nbytes >> 48) != 0) throw std::invalid_argument(fmt::format("cannot allocate {} bytes", group_digits(nbytes)));
  prepare_gpu(place);
  Buffer buffer = allocate_buffer(nbytes, place);
  Memory memory{.data = os::pointer(buffer.base), .nbytes = nbytes, .place = place, .keeper = buffer.storage};
  return std::make_shared<RegionState>(share(), std::move(memory), cache_.adopt(std::move(buffer)), false);
}

void RegionTable::list(const std::shared_ptr<RegionState>& region) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw std::invalid_argument("the endpoint is closed");
  listed_.emplace(region.get(), region);
}

void RegionTable::unlist(const RegionState& region) {
  const std::scoped_lock lock(mutex_);
  listed_.erase(&region);
}

std::size_t RegionTable::count() const {
  const std::scoped_lock lock(mutex_);
  return listed_.size();
}

void RegionTable::close(const std::shared_ptr<RegionState>& region) const {
  if (!fork_guard_.inherited() && !region->released()) closer_(region);
}

void RegionTable::close_all() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto listed = listed_ | std::views::values;
  const std::vector all(listed.begin(), listed.end());
  lock.unlock();
  for (const auto& weak : all) {
    if (const std::shared_ptr<RegionState> region = weak.lock()) close(region);
  }
}

void RegionTable::check(const Span::Sources& regions, bool to_be_written) const {
  for (const auto& region : regions) {
    if (region->table.get() != this) throw std::invalid_argument("the region belongs to another endpoint");
    if (region->closed()) throw closed_region();
    if (to_be_written && region->read_only) {
      throw std::invalid_argument("the memory is read-only: it can be a source, or be exported with access 'r'");
    }
  }
}

}  // namespace crossdock
