#include "engine/transport/sub_transfer.h"

#include <algorithm>

#include "engine/os/cursor.h"

namespace crossdock {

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

}  // namespace crossdock
