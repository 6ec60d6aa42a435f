#include "engine/memory/region.h"

#include <ranges>
#include <stdexcept>
#include <thread>

#include "engine/endpoint/engine.h"
#include "engine/memory/key_ranges.h"
#include "engine/os/interrupt.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

void await_readers(RegionState& region) {
  while (!region.readers.empty()) std::this_thread::sleep_for(1ms);
}

}  // namespace

RegionState::RegionState(std::shared_ptr<Core> endpoint, Memory memory, RegistrationCache::Registration registration)
    : core(std::move(endpoint)),
      address(os::address_of(memory.data)),
      nbytes(memory.nbytes),
      place(registration.buffer()->place),
      read_only(memory.read_only),
      hold(std::make_unique<Hold>(std::move(memory.keeper), std::move(registration))) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
RegionState::~RegionState() {
  if (!hold || borrowed || core->fork_guard.inherited()) return;
  core->regions.unlist(*this);
  // Freeing an allocation may wait for the device.
  if (hold->registration.buffer()->storage) core->discard(std::move(hold));
}

void check_regions(const Core& core, const Span::Sources& regions, bool to_be_written) {
  for (const auto& region : regions) {
    if (region->core.get() != &core) throw std::invalid_argument("the region belongs to another endpoint");
    if (region->closed) throw std::invalid_argument("the region is closed");
    if (to_be_written && region->read_only) {
      throw std::invalid_argument("the memory is read-only: it can be a source, or be exported with access 'r'");
    }
  }
}

void Regions::prepare(const Place& place) {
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
  core_.staging.prepare(place.device);
}

std::shared_ptr<RegionState> Regions::enter_in_cache(Memory memory) {
  core_.enter();
  if (memory.nbytes == 0) memory.place = {};  // it has no address to ask a driver about
  if (memory.nbytes > 0 && !memory.data) throw std::invalid_argument("the memory's address is null");
  prepare(memory.place);
  RegistrationCache::Registration registration = core_.cache.acquire(memory);
  return std::make_shared<RegionState>(core_.shared_from_this(), std::move(memory), std::move(registration));
}

Region Regions::keep(const std::shared_ptr<RegionState>& region) {
  const auto lock = core_.enter();
  add_key_range(*region);
  const std::scoped_lock listing(open_mutex_);
  open_.emplace(region.get(), region);
  return Region(region);
}

void Regions::unlist(const RegionState& region) {
  const std::scoped_lock listing(open_mutex_);
  open_.erase(&region);
}

std::size_t Regions::count() const {
  const std::scoped_lock listing(open_mutex_);
  return open_.size();
}

Region Regions::add(Memory memory) { return keep(enter_in_cache(std::move(memory))); }

Span Regions::borrow(Memory memory) {
  const std::shared_ptr<RegionState> region = enter_in_cache(std::move(memory));
  region->borrowed = true;
  return region->span(region);
}

Region Regions::allocate(std::uint64_t nbytes, Place place) {
  core_.enter();
  if ((nbytes >> 48) != 0) throw std::invalid_argument(fmt::format("cannot allocate {} bytes", group_digits(nbytes)));
  return keep(make(nbytes, place));
}

std::shared_ptr<RegionState> Regions::make(std::uint64_t nbytes, Place place) {
  prepare(place);
  Buffer buffer = allocate_buffer(nbytes, place);
  Memory memory{.data = os::pointer(buffer.base), .nbytes = nbytes, .place = place, .keeper = buffer.storage};
  return std::make_shared<RegionState>(core_.shared_from_this(), std::move(memory),
                                       core_.cache.adopt(std::move(buffer)));
}

void Regions::close(const std::shared_ptr<RegionState>& region) {
  std::unique_ptr<RegionState::Hold> released;  // after the lock: freeing GPU memory waits for the device
  auto lock = core_.lock();
  if (!region->hold) return;
  region->closed = true;
  const auto users = core_.transfers.users_of(region.get());
  lock.unlock();
  const auto detached = finish_detached(core_, users, {core_.settings.timeout, true});

  lock.lock();
  std::vector<Transfer> ending = core_.transfers.fail_all(users, {Fault::cancelled, "its region was closed"});
  const Transfer fenced = ending.emplace_back(
      core_.exports.revoke({region->tickets.begin(), region->tickets.end()}, core_.settings.timeout));
  lock.unlock();

  wait_interruptibly(ending);
  fenced.wait();
  await_readers(*region);
  lock.lock();
  released = std::move(region->hold);
  if (released) released->registration.evict_after_use();
  unlist(*region);
  throw_unseen_failure(detached);
}

void Regions::clear() {
  std::unique_lock listing(open_mutex_);
  const auto listed = open_ | std::views::values;
  const std::vector all(listed.begin(), listed.end());
  listing.unlock();
  for (const auto& weak : all) {
    if (const std::shared_ptr<RegionState> region = weak.lock()) close(region);
  }
}

Region::Region(const std::shared_ptr<RegionState>& state) : Span(state->span(state)) {}

Place Region::place() const { return sources()[0]->place; }

bool Region::closed() const {
  const auto lock = sources()[0]->core->lock();
  return sources()[0]->closed;
}

Memory Region::memory() const {
  const RegionState& region = *sources()[0];
  const auto lock = region.core->lock();
  check_regions(*region.core, sources(), false);
  // A view keeps the region too, so that its memory stays registered, and mappable by peers.
  auto keeper = std::make_shared<std::pair<std::shared_ptr<RegionState>, std::shared_ptr<void>>>(sources()[0],
                                                                                                 region.hold->keeper);
  return {os::pointer(region.address), region.nbytes, region.place, region.read_only, std::move(keeper)};
}

void Region::close() const {
  Core& core = *sources()[0]->core;
  if (!core.fork_guard.inherited()) core.regions.close(sources()[0]);
}

}  // namespace crossdock
