#pragma once

#include <deque>
#include <memory>

#include "engine/os/executor.h"
#include "engine/transport/framed_stream.h"

namespace crossdock {

struct PeerState;

/// Finds out why a peer's TCP connections are silent, by pinging it over new ones. If a new connection gets an answer
/// while the old ones stay silent, those are replaced: their route has gone, or TCP has backed off during an outage. A
/// frozen peer answers on none, and keeps its connections. Used under the endpoint's lock.
class SilenceCheck {
 public:
  /// Whether a connection that owes an answer has been silent for a third of the timeout.
  static bool is_needed(const PeerState& peer, Instant now);

  explicit SilenceCheck(std::shared_ptr<PeerState> peer);

  /// Finishes once the silence has ended, or has lasted for another timeout.
  os::Next step();

 private:
  struct Probe {
    FramedStream channel;
    Instant dialled;
  };

  void dial(Instant now);
  void poll(Instant now);
  void replace_connections(Instant now);

  std::shared_ptr<PeerState> peer_;
  Duration interval_;  ///< Between two probes.
  Instant began_;
  Instant next_dial_;
  std::deque<Probe> probes_;
  /// When the probe that got an answer was dialled, and when the answer came.
  Instant dialled_ = kNever;
  Instant answered_ = kNever;
};

}  // namespace crossdock
