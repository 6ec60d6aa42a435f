#pragma once

// How many TCP connections carry bulk data to one peer.

#include <cstdint>

#include "engine/stream/trial.h"

namespace crossdock {

/// Finds the number of connections by trials. A network hashes each connection to one of its paths, and says nothing
/// of how many paths there are, so only the measured rate can tell whether more connections help.
///
/// Each trial is of more connections or of fewer. One that changes nothing doubles the pause before the next, which
/// goes the other way. All times count only while slices are in flight.
class ConnectionScaler {
 public:
  /// What has been delivered since the last sample.
  struct Sample {
    std::uint64_t bytes = 0;
    Duration busy{};
    /// Other slices were waiting behind these, so another connection would have had work.
    bool backlog = false;
    /// No connection is being made.
    bool steady = true;
    /// About how long a slice takes.
    Duration delay{};
  };

  ConnectionScaler(unsigned least, unsigned most) : least_(least), most_(most), count_(least), tried_(least) {}

  /// The first `active` connections take slices.
  unsigned active() const { return trial_.is_trying() ? tried_ : count_; }
  /// The first `kept` connections stay open. A connection that was made again would take another path.
  unsigned kept() const { return count_ > tried_ ? count_ : tried_; }
  bool has_grown() const { return active() > least_; }

  void add(const Sample& sample);
  /// Connections have closed, and those that replace them may cover fewer paths.
  void on_paths_changed();

 private:
  struct Period : TrialPeriod {
    std::uint64_t backlog_bytes = 0;
  };

  void end_period();
  bool more_are_faster(const Period& usual) const;
  void begin_trial();
  void end_trial(bool adopt);

  unsigned least_;
  unsigned most_;
  unsigned count_;
  unsigned tried_;  ///< Equals `count_` between trials.
  Trial<Period> trial_;
  bool upwards_ = true;  ///< The way of this trial, or of the next.
  bool has_just_grown_ = false;
  Period period_;
  Duration pause_{};
  Duration waited_{};
  double rate_ = 0;  ///< With `count_` connections, at the last trial.
};

}  // namespace crossdock
