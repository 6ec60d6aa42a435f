#include "engine/owner/lending.h"

#include <algorithm>

namespace crossdock {
namespace {

// Far above the ids that the registration cache gives out.
constexpr std::uint64_t kFirstPartId = std::uint64_t{1} << 62;

KeyRanges& key_ranges_of(const Buffer& buffer) {
  if (!buffer.key_ranges) buffer.key_ranges = std::make_shared<KeyRanges>();
  return *buffer.key_ranges;
}

}  // namespace

bool Lending::shares_keys_with(const PeerInfo& peer) const {
  for (const std::string& transport : peer.transports) {
    Backend* backend = endpoint_.backends().find(transport);
    if (!backend || !BackendList::unreachable_reason(*backend, peer).empty()) continue;
    if (backend->sharing() && backend->sharing()->shares_keys()) return true;
    if (backend->takes_any_memory()) return false;
  }
  return false;
}

bool Lending::maps_remotely(const Buffer& buffer, const PeerInfo& peer) const {
  return std::ranges::any_of(endpoint_.backends(), [&](const auto& backend) {
    return peer.has_transport(backend->name()) && backend->sharing() && backend->sharing()->maps_remotely(buffer, peer);
  });
}

void Lending::add_key_range(RegionState& region) {
  if (!region.place.on_gpu()) return;
  region.key_range() = key_ranges_of(*region.buffer()).add_registered(region.address, region.nbytes);
}

std::shared_ptr<const Buffer> Lending::buffer_for_keys(RegionState& region, Access access, const PeerInfo& peer) {
  std::shared_ptr<const Buffer> whole = region.buffer();
  // A narrower key would keep nothing from a peer that maps the whole allocation.
  if (maps_remotely(*whole, peer)) return whole;

  // A GPU's buffer is a whole allocation, but a host buffer is no more than what was registered.
  const std::uint64_t base = region.place.on_gpu() ? region.address : whole->base;
  const std::uint64_t size = region.place.on_gpu() ? region.nbytes : whole->size;
  const bool peers_read_only = !allows(access, Access::write) && !whole->read_only;
  if (size == whole->size && !peers_read_only) return whole;

  std::shared_ptr<KeyRange>& range = region.key_range();
  if (!range) range = key_ranges_of(*whole).borrow(base, size);
  if (range->size == whole->size && !peers_read_only) return whole;
  std::shared_ptr<const Buffer>& part = range->buffers[peers_read_only ? 1 : 0];
  if (!part) part = make_part(*whole, *range, peers_read_only);
  return part;
}

std::shared_ptr<const Buffer> Lending::make_part(const Buffer& whole, const KeyRange& range, bool peers_read_only) {
  Buffer part{.id = BufferId{kFirstPartId + endpoint_.next_number()}, .base = range.base, .size = range.size};
  part.place = whole.place;
  part.file = whole.file;
  part.range = whole.range;
  part.read_only = whole.read_only;
  part.peers_read_only = peers_read_only;
  return {new Buffer(std::move(part)), [on_dropped = on_dropped_, fork_guard = os::ForkGuard()](const Buffer* dropped) {
            const std::unique_ptr<const Buffer> owned(dropped);
            if (dropped->named && !fork_guard.inherited()) on_dropped(dropped->id);
          }};
}

}  // namespace crossdock
