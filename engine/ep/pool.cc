#include "engine/ep/pool.h"

#include <algorithm>
#include <utility>

#include "engine/os/system.h"

namespace crossdock::ep {
namespace {

constexpr std::uint64_t kGranularity = 512;

std::uint64_t rounded_up(std::uint64_t nbytes) { return (nbytes + kGranularity - 1) / kGranularity * kGranularity; }

struct Range {
  std::uint64_t offset;
  std::uint64_t nbytes;
};

}  // namespace

Pool::Pool(Memory memory) : memory_(std::move(memory)) { release(0, memory_.nbytes / kGranularity * kGranularity); }

std::optional<Memory> Pool::take(std::uint64_t nbytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(free_, [&](const auto& range) { return range.second >= nbytes; });
  if (found == free_.end() || nbytes == 0) return {};
  return take_range(found->first, nbytes);
}

Memory Pool::take_largest() {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::max_element(free_, {}, &decltype(free_)::value_type::second);
  return found == free_.end() ? Memory{.data = memory_.data} : take_range(found->first, found->second);
}

Memory Pool::take_range(std::uint64_t offset, std::uint64_t nbytes) {
  const std::uint64_t taken = rounded_up(nbytes);
  if (const std::uint64_t rest = free_.extract(offset).mapped() - taken) free_[offset + taken] = rest;
  const std::shared_ptr<Range> lifetime(new Range{offset, taken}, [pool = shared_from_this()](Range* ended) {
    const std::unique_ptr<Range> range(ended);
    pool->release(range->offset, range->nbytes);
  });
  return {static_cast<char*>(memory_.data) + offset, nbytes, memory_.place, false, lifetime};
}

void Pool::shrink(Memory& taken, std::uint64_t nbytes) {
  Range& range = *static_cast<Range*>(taken.keeper.get());
  const std::uint64_t kept = rounded_up(taken.nbytes = nbytes);
  release(range.offset + kept, std::exchange(range.nbytes, kept) - kept);
}

void Pool::release(std::uint64_t offset, std::uint64_t nbytes) {
  if (nbytes == 0) return;
  const std::scoped_lock lock(mutex_);
  if (const auto next = free_.extract(offset + nbytes)) nbytes += next.mapped();
  const auto after = free_.upper_bound(offset);
  if (after != free_.begin() && std::prev(after)->first + std::prev(after)->second == offset) {
    std::prev(after)->second += nbytes;
  } else {
    free_[offset] = nbytes;
  }
}

bool Pool::contains(const void* data) const {
  return os::address_of(data) - os::address_of(memory_.data) < memory_.nbytes;
}

}  // namespace crossdock::ep
