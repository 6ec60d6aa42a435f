#pragma once

// Brings back the targets whose NICs have failed.

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "engine/ep/liveness.h"

namespace crossdock::ep {

/// Adding a target blocks, for seconds if a NIC is dead, so a thread of its own does that. The thread starts at the
/// first request.
class Reconnector {
 public:
  Reconnector(const Membership& membership, const Liveness& liveness) : membership_(membership), liveness_(liveness) {}
  /// Closes the remote of a relay that is being connected to, since nothing else ends that wait for its owner.
  ~Reconnector();

  /// Tries to reach the rank's relay by a NIC, until that succeeds or the rank is lost.
  void request(int rank);
  /// Returns the new target once, if there is one.
  std::optional<Channel::TargetId> take(int rank);

 private:
  struct Attempts {
    Instant next = kNever;
    /// It only grows, so that a link which comes up but then fails under load stalls the group ever more rarely.
    Duration pause = 100ms;
    std::optional<Channel::TargetId> target;

    void schedule();
  };

  void run();
  std::optional<Channel::TargetId> try_to_connect(int rank) const;

  const Membership& membership_;
  const Liveness& liveness_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;  ///< Guards the two members that follow.
  std::map<int, Attempts> attempts_;
  std::optional<int> connecting_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace crossdock::ep
