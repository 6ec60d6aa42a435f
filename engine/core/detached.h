#pragma once

// A transfer is detached once its last handle has been dropped. Nobody can wait for it or read its error, so closing
// its endpoint, region or remote does both, as closing a file does for buffered writes.

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "crossdock/transfer.h"

namespace crossdock {

struct Core;

/// Stands for all transfers to one peer that have failed since the user last learnt of such a failure.
struct FailureReport {
  explicit FailureReport(Error first) : error(std::move(first)) {}

  const Error error;
  std::atomic<bool> detached = false;  ///< One of the transfers has no handle.
  std::atomic<bool> seen = false;      ///< The user knows that one of them has ended.
};

/// The failures that closing the endpoint may have to raise. Used under the endpoint's lock.
class FailureReports {
 public:
  /// The operation has just been given its error.
  void add(Operation& operation);
  /// The oldest failure of a detached transfer that the user doesn't know of. All count as seen afterwards.
  std::optional<Error> take();

 private:
  std::vector<std::shared_ptr<FailureReport>> reports_;
};

struct CloseTimeout {
  Duration duration;
  /// Whether the wait for detached transfers goes on past `duration` while their data moves.
  bool extends;
};

/// Waits for those of the operations that are detached, fails any that outlast the timeout, and returns their first
/// error. The caller holds no lock. An InterruptScope may end the wait.
std::optional<Error> finish_detached(Core& core, std::vector<std::shared_ptr<Operation>> operations,
                                     CloseTimeout timeout);

}  // namespace crossdock
