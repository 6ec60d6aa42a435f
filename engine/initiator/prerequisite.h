#pragma once

#include <memory>

#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// Releases a notification when a transfer that it follows succeeds, and fails it if that transfer fails.
class Prerequisite final : public Watcher {
 public:
  Prerequisite(std::shared_ptr<TransferState> earlier, const std::shared_ptr<PeerTransfer>& later)
      : earlier_(std::move(earlier)), later_(later) {}

  void ended() noexcept override;

  /// Releases, at once, the notifications among a succeeded transfer's watchers that go to the same peer, and removes
  /// those watchers. The caller holds that peer's lock, so nothing that the user posts on seeing the success can
  /// overtake them.
  static void release_for_same_peer(const PeerTransfer& earlier, TransferState::Watchers& watchers);

 private:
  const std::shared_ptr<TransferState> earlier_;
  const std::weak_ptr<PeerTransfer> later_;
};

}  // namespace crossdock
