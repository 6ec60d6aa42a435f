#include "engine/owner/served_rails.h"

#include "engine/rdma/nic_pairs.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxRails = 8 * kMaxNics;

}  // namespace

void ServedRails::add(const RailCall& call, std::unique_ptr<AcceptedRail>& rail) {
  const std::pair key(call.transport, call.pair);
  if (auto old = rails_.extract(key)) destroy_later(std::move(old.mapped().rail));
  if (rails_.size() == kMaxRails) throw Error(Fault::limit_exceeded, "it has too many rails from this endpoint");
  rails_[key] = {call.epoch, std::move(rail)};
}

void ServedRails::remove(const RailCall& call) {
  const auto found = rails_.find({call.transport, call.pair});
  if (found != rails_.end() && found->second.rail->address() == call.address)
    destroy_later(std::move(rails_.extract(found).mapped().rail));
}

void ServedRails::close(std::uint64_t up_to_epoch) {
  for (auto at = rails_.begin(); at != rails_.end();) {
    const auto served = at++;
    if (served->second.epoch <= up_to_epoch) destroy_later(std::move(rails_.extract(served).mapped().rail));
  }
}

// A deleter does the work, so that it is done even if the pool has stopped and only drops what it is given.
void ServedRails::destroy_later(std::unique_ptr<AcceptedRail> rail) {
  ++*closing_;
  blocking_pool_.discard(std::shared_ptr<AcceptedRail>(rail.release(), [closing = closing_](AcceptedRail* closed) {
    delete closed;
    --*closing;
  }));
}

}  // namespace crossdock
