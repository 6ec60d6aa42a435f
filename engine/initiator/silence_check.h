#pragma once

#include <deque>
#include <memory>

#include "engine/initiator/failover.h"

namespace crossdock {

/// Finds out why a peer's TCP connections are silent, by pinging it over new ones. If a new connection gets a reply
/// while the old ones stay silent, those are replaced: their route has gone, or TCP has backed off during an outage. A
/// frozen peer replies on none, and keeps its connections.
class SilenceCheck final : public os::Task {
 public:
  /// Whether a connection that owes a reply has been silent for a third of the timeout.
  static bool is_needed(Pairing& pairing, const Failover& failover, Instant now);

  /// Made under the peer's lock. It finishes once the silence has ended, or has lasted for another timeout.
  SilenceCheck(Pairing& pairing, const Failover& failover);

 private:
  struct Probe {
    FramedStream stream;
    Instant dialled;
  };

  os::Next step() override;
  void dial(Instant now);
  void poll(Instant now);
  void replace_connections(Instant now);
  std::string ping() const;

  const std::shared_ptr<PeerState> peer_;
  Pairing& pairing_;
  const Failover& failover_;
  const Duration interval_;  ///< Between two probes.
  const Instant began_;
  Instant next_dial_;
  std::deque<Probe> probes_;
  /// When the probe that got a reply was dialled, and when the reply came.
  Instant dialled_ = kNever;
  Instant replied_ = kNever;
};

}  // namespace crossdock
