#include "engine/endpoint/closing.h"

#include <algorithm>

#include "engine/os/interruptible_wait.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

bool has_moved_since(const PeerTransfer& transfer, Instant time) {
  const std::scoped_lock lock(transfer.peer->mutex());
  return !transfer.ending() && std::ranges::any_of(transfer.sub_transfers, [&](const auto& part) {
    return part->unreported > 0 && part->link->last_progress(*part) > time;
  });
}

}  // namespace

bool wait_until_ended(std::span<const Transfer> transfers, Duration timeout) {
  return wait_interruptibly(timeout, [&](Duration turn) {
    while (!transfers.empty() && transfers.front().done()) transfers = transfers.subspan(1);
    return wait_for(transfers, turn, false);
  });
}

PeerTransfers find_users(TransferIndex& index, const void* resource) {
  TransferIndex::Users users;
  poll_interruptibly(Duration::max(), [&] { return !(users = index.users_of(resource)).being_copied; });
  return std::move(users.transfers);
}

PeerTransfers finish_detached(PeerTransfers transfers, CloseTimeout timeout) {
  std::erase_if(transfers, [](const auto& transfer) { return !transfer->detached() || transfer->reserved; });
  const std::vector<Transfer> awaited(transfers.begin(), transfers.end());
  for (Instant began = Clock::now(); !wait_until_ended(awaited, timeout.duration); began = Clock::now()) {
    const auto moves = [&](const auto& transfer) { return has_moved_since(*transfer, began); };
    if (timeout.extends && std::ranges::any_of(transfers, moves)) continue;
    const Error late(Fault::timeout, fmt::format("it had not ended after {}", in_seconds(timeout.duration)));
    for (const auto& transfer : transfers) transfer->abort(late);
    break;
  }
  return transfers;
}

// The newest go first. Otherwise a notification would fail of the transfer that it follows, and not with the reason.
std::vector<Transfer> cancel_all(const PeerTransfers& transfers, const std::string& reason) {
  const Error error(Fault::cancelled, reason);
  std::for_each(transfers.rbegin(), transfers.rend(), [&](const auto& transfer) { transfer->abort(error); });
  return {transfers.begin(), transfers.end()};
}

}  // namespace crossdock
