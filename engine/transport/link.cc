#include "engine/transport/link.h"

#include <algorithm>

#include "engine/endpoint/engine.h"
#include "engine/os/cursor.h"

namespace crossdock {

void SubTransfer::report_moved(std::uint64_t bytes, std::uint64_t old_word) const {
  Core& core = *operation->core;
  const std::scoped_lock lock(core.mutex);
  core.transfers.moved(*this, bytes, old_word);
}

void SubTransfer::report_failure(const std::exception& error) const {
  Core& core = *operation->core;
  const std::scoped_lock lock(core.mutex);
  core.transfers.fail(*operation, as_error(error));
}

std::uint64_t SubTransfer::owner_runs() const {
  std::uint64_t runs = remote.runs();
  for (const auto& target : targets) {
    const Layout& located = target->located;
    if (located.runs() > 1) runs = std::max(runs, nbytes() / targets.size() / (located.nbytes() / located.runs()));
  }
  return runs;
}

std::uint64_t SubTransfer::uniform_length(std::uint64_t offset, std::uint64_t length) const {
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

CopyScope::CopyScope(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t max_bytes,
                     std::uint64_t max_blocks)
    : sub_transfer_(sub_transfer), offset_(offset), pass_(AccessGuard::enter(sub_transfer.guard)) {
  if (!pass_) return;
  try {
    const std::uint64_t length = sub_transfer.remote.fit_blocks(offset, max_bytes, max_blocks);
    length == sub_transfer.nbytes() ? locate(sub_transfer.remote, max_blocks)
                                    : locate(sub_transfer.remote.slice(offset, length), max_blocks);
    if (nbytes() < sub_transfer.nbytes()) local_ = sub_transfer.local.slice(offset, nbytes());
  } catch (...) {
    leave();
    throw;
  }
}

void CopyScope::locate(const Layout& wanted, std::uint64_t max_blocks) {
  for (const Pattern& pattern : wanted.patterns()) {
    const Target& target = *sub_transfer_.targets[pattern.tag];
    InflightCount* claim = target.claim.get();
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

void CopyScope::shorten(std::uint64_t length) {
  if (length == nbytes()) return;
  remote_ = remote_.slice(0, length);
  local_ = sub_transfer_.local.slice(offset_, length);
}

void CopyScope::leave() {
  if (claim_) claim_->leave();
  for (InflightCount* claim : more_claims_) claim->leave();
}

}  // namespace crossdock
