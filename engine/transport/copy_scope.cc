#include "engine/transport/copy_scope.h"

#include <algorithm>

namespace crossdock {

CopyScope::CopyScope(const SubTransfer& sub_transfer, std::uint64_t offset, std::uint64_t max_bytes,
                     std::uint64_t max_blocks)
    : sub_transfer_(sub_transfer), offset_(offset), access_(AccessGuard::enter(sub_transfer.guard)) {
  if (!access_) return;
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
    InflightCount* inflight = target.inflight.get();
    if (!inflight_) {
      inflight->enter();
      inflight_ = inflight;
    } else if (const auto at = std::ranges::lower_bound(other_inflight_, inflight);
               inflight != inflight_ && (at == other_inflight_.end() || *at != inflight)) {
      inflight->enter();
      other_inflight_.insert(at, inflight);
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
  if (inflight_) inflight_->leave();
  for (InflightCount* inflight : other_inflight_) inflight->leave();
}

}  // namespace crossdock
