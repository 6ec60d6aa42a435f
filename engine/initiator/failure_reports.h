#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>

#include "engine/initiator/peer_transfer.h"

namespace crossdock {

/// The failures that closing may have to raise. Nobody can read the error of a transfer whose last handle has been
/// dropped, so closing its endpoint, region or remote does, as closing a file does for buffered writes. Thread-safe,
/// with a leaf lock.
class FailureReports {
 public:
  /// Whether closing raises such a failure of the transfer, if it is detached.
  static bool is_raised(const PeerTransfer& transfer, Fault fault);

  /// The transfer has just been given its error, under its peer's lock.
  void add(PeerTransfer& transfer);

  /// Throws the oldest failure of a detached transfer that the user doesn't know of. All count as seen afterwards.
  void throw_unseen();
  /// Does the same for these transfers alone, which have ended.
  static void throw_unseen(const PeerTransfers& transfers);

 private:
  std::mutex mutex_;
  std::map<std::tuple<Incarnation, Fault, TicketId>, std::shared_ptr<FailureReport>> reports_;
};

}  // namespace crossdock
