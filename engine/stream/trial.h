#pragma once

// Compares two ways to use a link by their measured rates. One of the two is the costlier: it compresses, or has more
// connections.

#include <cstdint>
#include <optional>

#include "engine/os/clock.h"

namespace crossdock {

/// What a link has delivered in one way. Its times count only while slices are in flight.
struct TrialPeriod {
  Duration settling{};  ///< The time that has passed unmeasured, for windows and queues to adapt.
  Duration busy{};
  std::uint64_t bytes = 0;

  double rate() const { return static_cast<double>(bytes) / std::chrono::duration<double>(busy).count(); }
};

/// A trial takes three periods: in the present way, in the other way, and in the present way again. The costlier way
/// must win both comparisons, because a machine's speed drifts.
template <class Period>
class Trial {
 public:
  bool is_running() const { return phase_ != Phase::idle; }
  /// Whether the link is to use the other way now.
  bool is_trying() const { return phase_ == Phase::trying; }
  /// The period in the other way, once it has ended.
  const Period& tried() const { return tried_; }

  /// `before` has just ended.
  void begin(const Period& before) {
    before_ = before;
    phase_ = Phase::trying;
  }

  /// Takes the next period of a running trial. If that ends the trial, returns whether the costlier way has won.
  /// `costlier_wins` is given a period in the present way, and compares it with `tried()`.
  template <class Compare>
  std::optional<bool> end_period(const Period& period, const Compare& costlier_wins) {
    const bool was_trying = is_trying();
    if (was_trying) tried_ = period;
    const bool wins = costlier_wins(was_trying ? before_ : period);
    phase_ = was_trying && wins ? Phase::confirming : Phase::idle;
    return is_running() ? std::nullopt : std::optional(wins);
  }

 private:
  enum class Phase : std::uint8_t { idle, trying, confirming };

  Phase phase_ = Phase::idle;
  Period before_;
  Period tried_;
};

}  // namespace crossdock
