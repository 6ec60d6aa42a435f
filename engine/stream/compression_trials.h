#pragma once

// Whether a link compresses its slices.

#include <cstdint>

#include "engine/stream/trial.h"

namespace crossdock {

/// Finds by trials whether compression raises the rate of one direction of a link. That depends on the data, the
/// network and the free cores of both ends, so only the measured rate can tell.
///
/// Trials are spaced so that the worse way costs a small share of the time, and each trial that changes nothing doubles
/// the pause. All times count only while slices are in flight.
class CompressionTrials {
 public:
  /// A slice that has its reply.
  struct Sample {
    std::uint64_t bytes = 0;  ///< 0 if the slice has failed.
    std::uint64_t saved_bytes = 0;
    bool compressible = false;  ///< What `on_sent` returned for it.
  };

  /// Returns whether the slice should be compressed.
  bool on_sent(Instant now);
  void on_reply(const Sample& sample, Instant now);
  /// The slices in flight will get no reply.
  void on_interrupted();

  /// Whether compression has won the last trial.
  bool is_chosen() const { return chosen_; }

 private:
  struct Period : TrialPeriod {
    std::uint64_t saved_bytes = 0;
    std::uint64_t slices = 0;
  };

  bool compresses() const { return chosen_ != trial_.is_trying(); }
  void end_period();
  /// About how much time a trial would lose, if the present way is the better.
  Duration cost_of_trial() const;
  /// Compares the period that was tried with the one that has just ended, or with the one before the trial.
  bool compression_wins(const Period& usual) const;
  void end_trial(bool compress);

  bool chosen_ = false;
  Trial<Period> trial_;
  std::uint64_t in_flight_ = 0;
  Instant sampled_at_;  ///< The time before this has been counted, or was idle.
  Period period_;
  Duration pause_{};
  /// The first trial gets a head start, since on a slow link it costs only a few milliseconds, and may gain much.
  Duration waited_ = 300ms;
};

}  // namespace crossdock
