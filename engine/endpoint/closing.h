#pragma once

// What closing an endpoint, a region and a remote have in common: their transfers must end first.

#include <span>

#include "engine/initiator/transfer_index.h"

namespace crossdock {

struct CloseTimeout {
  Duration duration;
  /// Whether the wait for detached transfers goes on past `duration` while their data is moving.
  bool extends;
};

// The caller of each of these holds no lock, and an InterruptScope may end the wait.

/// Returns whether all of the transfers ended in time.
bool wait_until_ended(std::span<const Transfer> transfers, Duration timeout = Duration::max());

/// Returns the transfers that use a closed region or remote, once no posting thread is copying through it.
PeerTransfers find_users(TransferIndex& index, const void* resource);

/// Waits for those of the transfers whose handles have been dropped, fails any that outlast the timeout, and returns
/// them. Nobody else can wait for those, or read their errors.
PeerTransfers finish_detached(PeerTransfers transfers, CloseTimeout timeout);

/// Cancels the transfers that aren't ending already, and returns all of them to wait for.
std::vector<Transfer> cancel_all(const PeerTransfers& transfers, const std::string& reason);

}  // namespace crossdock
