// The methods of Region.

#include "engine/memory/region.h"

#include "crossdock/endpoint.h"
#include "engine/os/system.h"
#include "engine/transport/transfer_state.h"

namespace crossdock {
namespace {

const RegionState& own_state(const Region& region) {
  const RegionState& state = *region.sources().front();
  if (state.table->fork_guard().inherited()) throw inherited_endpoint();
  return state;
}

}  // namespace

Region::Region(const std::shared_ptr<RegionState>& state) : Span(span_of(state)) {}

Place Region::place() const { return sources().front()->place; }

bool Region::closed() const { return own_state(*this).closed(); }

Memory Region::memory() const {
  const RegionState& region = own_state(*this);
  // A view keeps the region too, so that its memory stays registered, and peers can still map it.
  auto keeper = std::make_shared<std::pair<std::shared_ptr<RegionState>, std::shared_ptr<void>>>(sources().front(),
                                                                                                 region.keeper());
  return {os::pointer(region.address), region.nbytes, region.place, region.read_only, std::move(keeper)};
}

void Region::close() const { sources().front()->table->close(sources().front()); }

}  // namespace crossdock
