#include "engine/stream/compression_trials.h"

#include <algorithm>
#include <utility>

namespace crossdock {
namespace {

constexpr Duration kLeastMeasuredTime = 60ms;
// Replies come in bursts, so a period must have many slices, and several times as many as are in flight.
constexpr std::uint64_t kLeastMeasuredSlices = 24;
constexpr std::uint64_t kLeastMeasuredWindows = 2;
constexpr double kGainToCompress = 1.05;
// The pause before a trial is at least this many times what the trial may cost.
constexpr int kPausePerCost = 60;
// At worst, compressing and decompressing add their time to the transfer's. Together they take about this many bytes a
// second.
constexpr double kCodecRate = 2e9;
constexpr Duration kLongestDoubledPause = 32s;

}  // namespace

bool CompressionTrials::on_sent(Instant now) {
  if (in_flight_++ == 0) sampled_at_ = now;
  return compresses();
}

void CompressionTrials::on_interrupted() {
  in_flight_ = 0;
  period_ = {};
}

void CompressionTrials::on_reply(const Sample& sample, Instant now) {
  --in_flight_;
  const Duration busy = std::max<Duration>(now - std::exchange(sampled_at_, std::max(sampled_at_, now)), 0ns);
  waited_ += busy;
  if (sample.compressible != compresses() || sample.bytes == 0) {
    period_ = {};
    return;
  }
  if (period_.slices == 0 && period_.settling < kLeastMeasuredTime / 3) {
    period_.settling += busy;
    return;
  }
  period_.busy += busy;
  period_.bytes += sample.bytes;
  period_.saved_bytes += sample.saved_bytes;
  if (++period_.slices < std::max(kLeastMeasuredSlices, kLeastMeasuredWindows * in_flight_)) return;
  if (period_.busy < kLeastMeasuredTime) return;
  end_period();
  period_ = {};
}

void CompressionTrials::end_period() {
  if (trial_.is_running()) {
    const auto verdict = trial_.end_period(period_, [this](const Period& usual) { return compression_wins(usual); });
    if (verdict) end_trial(*verdict);
  } else if (waited_ >= std::max(pause_, kPausePerCost * cost_of_trial())) {
    trial_.begin(period_);
  }
}

Duration CompressionTrials::cost_of_trial() const {
  const double lost_share = chosen_ ? static_cast<double>(period_.saved_bytes) / static_cast<double>(period_.bytes)
                                    : period_.rate() / (period_.rate() + kCodecRate);
  return std::chrono::duration_cast<Duration>((period_.settling + period_.busy) * lost_share);
}

// Slices that have not shrunk can't be why the rate has risen. A link that limits the rate gains the whole ratio. Where
// the cores limit it, the rate is noisy, and so compression must gain half the ratio to begin.
bool CompressionTrials::compression_wins(const Period& usual) const {
  const Period& with = chosen_ ? usual : trial_.tried();
  const Period& without = chosen_ ? trial_.tried() : usual;
  const double ratio = static_cast<double>(with.bytes) / static_cast<double>(with.bytes - with.saved_bytes);
  const double least = chosen_ ? kGainToCompress : std::max(kGainToCompress, (1 + ratio) / 2);
  return std::min(ratio, with.rate() / without.rate()) > least;
}

void CompressionTrials::end_trial(bool compress) {
  // Data that does not shrink says nothing of the link, and costs little to try again.
  const bool confirmed = compress == chosen_ && (chosen_ || trial_.tried().saved_bytes > 0);
  pause_ = confirmed ? std::min(2 * waited_, kLongestDoubledPause) : 0ns;
  chosen_ = compress;
  waited_ = {};
}

}  // namespace crossdock
