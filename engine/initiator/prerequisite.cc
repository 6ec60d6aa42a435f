#include "engine/initiator/prerequisite.h"

#include "engine/initiator/failure_reports.h"
#include "engine/os/text.h"

namespace crossdock {

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
void Prerequisite::ended() noexcept {
  const std::shared_ptr<PeerTransfer> later = later_.lock();
  if (!later) return;
  const std::scoped_lock lock(later->peer->mutex());
  if (later->ending()) return;
  const std::optional<Error>& error = earlier_->error();
  if (!error) return later->driver.release_hold(*later);
  // The two share a report, because seeing either of them fail tells the user.
  if (const auto report = earlier_->report())
    later->set_report(report, FailureReports::is_raised(*later, error->fault()));
  // In a chain of notifications, each names only the first failure, or the messages would grow with the chain.
  constexpr std::string_view kNotSent = "it was not sent, because the ";
  std::string_view cause = error->what();
  if (const std::size_t at = cause.find(kNotSent); at != std::string_view::npos)
    cause.remove_prefix(at + kNotSent.size());
  later->driver.fail(*later, {error->fault(), fmt::format("{}{}", kNotSent, cause)});
}

void Prerequisite::release_for_same_peer(const PeerTransfer& earlier, TransferState::Watchers& watchers) {
  // A notification to the endpoint itself ends at once, so a chain of those would recurse.
  if (earlier.error() || earlier.kind == PeerTransfer::Kind::notify) return;
  std::erase_if(watchers, [&](const std::weak_ptr<Watcher>& weak) {
    const auto prerequisite = std::dynamic_pointer_cast<Prerequisite>(weak.lock());
    const std::shared_ptr<PeerTransfer> later = prerequisite ? prerequisite->later_.lock() : nullptr;
    if (!later || later->peer != earlier.peer) return false;
    later->driver.release_hold(*later);
    return true;
  });
}

}  // namespace crossdock
