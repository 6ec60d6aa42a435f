#include "engine/core/link.h"

#include <algorithm>

#include "engine/core/core.h"
#include "engine/os/cursor.h"

namespace crossdock {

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

std::uint64_t Leg::owner_runs() const {
  std::uint64_t runs = remote.runs();
  for (const auto& target : targets) {
    const Layout& located = target->located;
    if (located.runs() > 1) runs = std::max(runs, nbytes() / targets.size() / (located.nbytes() / located.runs()));
  }
  return runs;
}

std::uint64_t Leg::uniform_length(std::uint64_t offset, std::uint64_t length) const {
  const Pattern* pattern = remote.find(offset);
  const std::uint32_t tag = pattern->tag;
  std::uint64_t reached = offset;
  for (; reached < offset + length && pattern->tag == tag; ++pattern) reached = pattern->start + pattern->nbytes();
  length = std::min(length, reached - offset);

  const Layout& kinds = targets[tag]->kinds;
  if (kinds.runs() <= 1) return length;
  std::uint64_t uniform = 0;
  const std::uint32_t kind = kinds.find(Cursor(remote, offset).address())->tag;
  for (Cursor run(remote, offset); uniform < length;) {
    const Cursor zone(kinds, run.address());
    if (zone.tag() != kind) break;
    const std::uint64_t step = std::min(run.left(), zone.left());
    run.advance(step);
    uniform += step;
  }
  return std::min(length, uniform);
}

Visit::Visit(const Leg& leg, std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t max_blocks)
    : leg_(leg), offset_(offset), pass_(Gate::enter(leg.gate)) {
  if (!pass_) return;
  try {
    const std::uint64_t length = leg.remote.fit_blocks(offset, max_bytes, max_blocks);
    length == leg.nbytes() ? locate(leg.remote, max_blocks) : locate(leg.remote.slice(offset, length), max_blocks);
    if (nbytes() < leg.nbytes()) local_ = leg.local.slice(offset, nbytes());
  } catch (...) {
    leave();
    throw;
  }
}

void Visit::locate(const Layout& wanted, std::uint64_t max_blocks) {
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
    if (!remote_.append_selection(target.located, pattern, max_blocks) || remote_.blocks() > max_blocks) return;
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
