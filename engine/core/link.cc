#include "engine/core/link.h"

#include <algorithm>

#include "engine/core/core.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kMaxRunsInVisit = 1 << 15;

}  // namespace

void Leg::report_moved(std::uint64_t bytes, std::uint64_t old_word) const {
  Core& core = *operation->core;
  const std::scoped_lock lock(core.mutex);
  core.transfers.moved(*this, bytes, old_word);
}

void Leg::report_failure(const std::exception& error) const {
  Core& core = *operation->core;
  const std::scoped_lock lock(core.mutex);
  core.transfers.fail(*operation, as_error(error));
}

Visit::Visit(const Leg& leg, std::uint64_t offset, std::uint64_t max_bytes)
    : leg_(leg), offset_(offset), pass_(Gate::enter(leg.gate)) {
  if (!pass_) return;
  try {
    const std::uint64_t length = leg.remote.fit(offset, max_bytes, kMaxRunsInVisit);
    length == leg.nbytes() ? locate(leg.remote) : locate(leg.remote.slice(offset, length));
    if (nbytes() < leg.nbytes()) local_ = leg.local.slice(offset, nbytes());
  } catch (...) {
    leave();
    throw;
  }
}

void Visit::locate(const Layout& wanted) {
  for (const Pattern& pattern : wanted.patterns()) {
    const Target& target = *leg_.targets[pattern.tag];
    Claim* claim = target.claim.get();
    if (!claim_) {
      claim->enter();
      claim_ = claim;
    } else if (const auto at = std::ranges::lower_bound(more_claims_, claim);
               claim != claim_ && (at == more_claims_.end() || *at != claim)) {
      claim->enter();
      more_claims_.insert(at, claim);
    }
    if (!remote_.append_selection(target.located, pattern, kMaxRunsInVisit) || remote_.runs() > kMaxRunsInVisit) return;
  }
}

void Visit::shorten(std::uint64_t length) {
  if (length == nbytes()) return;
  remote_ = remote_.slice(0, length);
  local_ = leg_.local.slice(offset_, length);
}

void Visit::leave() {
  if (claim_) claim_->leave();
  for (Claim* claim : more_claims_) claim->leave();
}

}  // namespace crossdock
