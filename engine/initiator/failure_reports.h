#pragma once

// A transfer is detached once its last handle has been dropped. Nobody can wait for it or read its error, so closing
// its endpoint, region or remote does both, as closing a file does for buffered writes.

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "crossdock/transfer.h"
#include "engine/wire/ticket.h"

namespace crossdock {

struct Core;

/// Stands for the transfers that have failed of one cause since the user last learnt of it. A cause is the loss or
/// silence of a peer, or another fault of one ticket.
struct FailureReport {
  FailureReport(Error first, std::uint64_t transfer) : error(std::move(first)), number(transfer) {}

  const Error error;
  const std::uint64_t number;          ///< Of the first transfer.
  std::atomic<bool> detached = false;  ///< One of the transfers has no handle.
  std::atomic<bool> seen = false;      ///< The user knows that one of them has ended.
};

/// The failures that closing the endpoint may have to raise. Used under the endpoint's lock.
class FailureReports {
 public:
  /// The operation has just been given its error.
  void add(TransferState& operation);
  /// The oldest failure of a detached transfer that the user doesn't know of. All count as seen afterwards.
  std::optional<Error> take();

 private:
  std::map<std::tuple<Incarnation, Fault, TicketId>, std::shared_ptr<FailureReport>> reports_;
};

struct CloseTimeout {
  Duration duration;
  /// Whether the wait for detached transfers goes on past `duration` while their data moves.
  bool extends;
};

/// Waits for those of the operations that are detached, fails any that outlast the timeout, and returns them. The
/// caller holds no lock. An InterruptScope may end the wait.
std::vector<std::shared_ptr<TransferState>> finish_detached(Core& core,
                                                            std::vector<std::shared_ptr<TransferState>> operations,
                                                            CloseTimeout timeout);

/// Throws the first of their errors that the user doesn't know of. All count as seen afterwards.
void throw_unseen_failure(const std::vector<std::shared_ptr<TransferState>>& operations);

}  // namespace crossdock
