#pragma once

#include <memory>
#include <unordered_set>

#include "engine/os/executor.h"

namespace crossdock {

struct Core;
struct TransferState;
struct PeerState;

/// Fails what waits for a peer that has stopped making progress. It ticks only while something waits. Used under the
/// endpoint's lock.
class Deadlines {
 public:
  explicit Deadlines(Core& core);

  /// A transfer is under way.
  void watch();
  /// The peer has calls to answer.
  void watch(PeerState& peer);
  void clear() {
    called_.clear();
    checked_.clear();
  }

 private:
  os::Next tick();
  void expire_transfers(Instant cutoff);
  void expire_calls(Instant cutoff);
  void tend(Instant now);
  void check_silence(const std::shared_ptr<PeerState>& peer, Instant now);
  Error silence(const PeerState& peer) const;

  Core& core_;
  Duration interval_;
  std::shared_ptr<os::Task> ticker_;
  std::unordered_set<std::shared_ptr<PeerState>> called_;
  std::unordered_set<const PeerState*> checked_;  ///< These have a SilenceCheck.
  Instant due_ = kNever;
  bool watched_ = false;
  Instant thawed_;
};

}  // namespace crossdock
