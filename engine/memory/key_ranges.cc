#include "engine/memory/key_ranges.h"

#include "engine/endpoint/engine.h"

namespace crossdock {
namespace {

// Far above the ids that the registration cache gives out.
constexpr std::uint64_t kFirstId = std::uint64_t{1} << 62;

KeyRanges& ranges_of(const Buffer& buffer) {
  if (!buffer.key_ranges) buffer.key_ranges = std::make_shared<KeyRanges>();
  return *buffer.key_ranges;
}

std::shared_ptr<const Buffer> make_part(Core& core, const Buffer& whole, const KeyRange& range, bool peers_read_only) {
  Buffer part{.id = BufferId{kFirstId + core.next_number()}, .base = range.base, .size = range.size};
  part.place = whole.place;
  part.file = whole.file;
  part.range = whole.range;
  part.read_only = whole.read_only;
  part.peers_read_only = peers_read_only;
  return {new Buffer(std::move(part)), [&core, fork_guard = os::ForkGuard()](const Buffer* dropped) {
            const std::unique_ptr<const Buffer> owned(dropped);
            if (!dropped->named || fork_guard.inherited()) return;
            core.defer([&core, id = dropped->id] { core.service.buffer_dropped(id); });
          }};
}

}  // namespace

std::shared_ptr<KeyRange> KeyRanges::add_registered(std::uint64_t base, std::uint64_t size) {
  if (registered_.size() > 2 * registered_after_sweep_) {
    std::erase_if(registered_, [](const auto& entry) { return entry.second.expired(); });
    registered_after_sweep_ = registered_.size();
  }
  auto range = std::make_shared<KeyRange>(base, size);
  registered_.emplace(base, range);
  return range;
}

// Looks at the nearest one only. Missing an outer one costs a registration.
std::shared_ptr<KeyRange> KeyRanges::registered_round(std::uint64_t base, std::uint64_t size) {
  for (const auto after = registered_.upper_bound(base); after != registered_.begin();) {
    const auto nearest = std::prev(after);
    if (const std::shared_ptr<KeyRange> range = nearest->second.lock()) {
      return base + size <= range->base + range->size ? range : nullptr;
    }
    registered_.erase(nearest);
  }
  return nullptr;
}

std::shared_ptr<KeyRange> KeyRanges::borrow(std::uint64_t base, std::uint64_t size) {
  if (std::shared_ptr<KeyRange> outer = registered_round(base, size)) return outer;
  const auto [entry, is_new] = borrowed_.try_emplace({base, size});
  if (!is_new) return entry->second;
  entry->second = std::make_shared<KeyRange>(base, size);
  borrowed_by_age_.push_back(entry);
  if (borrowed_.size() > kMaxBorrowed) {
    borrowed_.erase(borrowed_by_age_.front());
    borrowed_by_age_.pop_front();
  }
  return entry->second;
}

void add_key_range(RegionState& region) {
  if (!region.place.on_gpu()) return;
  region.hold->key_range = ranges_of(*region.hold->registration.buffer()).add_registered(region.address, region.nbytes);
}

std::shared_ptr<const Buffer> buffer_for_peer(RegionState& region, Access access, const PeerInfo& peer) {
  Core& core = *region.core;
  std::shared_ptr<const Buffer> whole = region.hold->registration.buffer();
  // A narrower key would keep nothing from a peer that maps the whole allocation.
  const auto maps_it = [&](const auto& backend) {
    return std::ranges::count(peer.transports, backend->name()) > 0 && backend->lends_afar(*whole, peer);
  };
  if (!core.exports.lends_by_rails(peer) || std::ranges::any_of(core.backends, maps_it)) return whole;

  // A host buffer is no more than what was registered.
  const std::uint64_t base = region.place.on_gpu() ? region.address : whole->base;
  const std::uint64_t size = region.place.on_gpu() ? region.nbytes : whole->size;
  const bool peers_read_only = !allows(access, Access::write) && !whole->read_only;
  if (size == whole->size && !peers_read_only) return whole;

  std::shared_ptr<KeyRange>& range = region.hold->key_range;
  if (!range) range = ranges_of(*whole).borrow(base, size);
  if (range->size == whole->size && !peers_read_only) return whole;
  std::shared_ptr<const Buffer>& part = range->buffers[peers_read_only ? 1 : 0];
  if (!part) part = make_part(core, *whole, *range, peers_read_only);
  return part;
}

}  // namespace crossdock
