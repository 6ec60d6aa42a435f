#include "engine/stream/connection_scaler.h"

#include <algorithm>
#include <utility>

namespace crossdock {
namespace {

constexpr Duration kMinPeriod = 60ms;
constexpr int kDelaysPerPeriod = 3;
// A few new connections would too often be hashed to paths that are in use already, and so show no gain.
constexpr unsigned kMinAdded = 8;
// A mix of block sizes, reads and writes moves the rate by over a tenth from one period to the next.
constexpr double kGainToGrow = 1.25;
constexpr double kGainToKeep = 1.15;
constexpr Duration kFirstTrialPause = 500ms;
constexpr Duration kMaxTrialPause = 32s;

}  // namespace

void ConnectionScaler::add(const Sample& sample) {
  if (least_ == most_) return;
  waited_ += sample.busy;
  if (!sample.steady) {
    period_ = {};
    return;
  }
  const Duration length = std::max(kMinPeriod, kDelaysPerPeriod * sample.delay);
  if (period_.settling < length / 2) {
    period_.settling += sample.busy;
    return;
  }
  period_.busy += sample.busy;
  period_.bytes += sample.bytes;
  period_.backlog_bytes += sample.backlog ? sample.bytes : 0;
  if (period_.busy < length) return;
  end_period();
  period_ = {};
}

void ConnectionScaler::end_period() {
  if (trial_.is_running()) {
    const auto verdict = trial_.end_period(period_, [this](const Period& usual) { return more_are_faster(usual); });
    if (verdict) end_trial(*verdict == upwards_);
    return;
  }
  const bool backlog = 2 * period_.backlog_bytes >= period_.bytes;
  if (backlog && period_.rate() < rate_ / 2 && waited_ >= kFirstTrialPause) {  // A path in use has become congested.
    upwards_ = true;
    pause_ = {};
  }
  if (waited_ >= pause_ && (backlog || count_ > least_)) begin_trial();
}

bool ConnectionScaler::more_are_faster(const Period& usual) const {
  const double tried_rate = trial_.tried().rate();
  return upwards_ ? tried_rate > kGainToGrow * usual.rate() : usual.rate() > kGainToKeep * tried_rate;
}

void ConnectionScaler::begin_trial() {
  if (count_ == least_ || count_ == most_) upwards_ = count_ == least_;
  tried_ = upwards_ ? std::min(count_ + std::max(count_, kMinAdded), most_) : std::max(count_ / 2, least_);
  rate_ = period_.rate();
  trial_.begin(period_);
}

void ConnectionScaler::end_trial(bool adopt) {
  // A network that has shown several paths may have more, which one draw of connections can miss.
  const bool draws_again = std::exchange(has_just_grown_, adopt && upwards_) && upwards_;
  if (adopt) {
    count_ = tried_;
    rate_ = trial_.tried().rate();
  } else {
    tried_ = count_;
    upwards_ = draws_again || !upwards_;
  }
  // Trials follow each other at once only while they lead on in the same way.
  const bool leads_on = adopt ? count_ != least_ : draws_again;
  pause_ = leads_on ? 0ns : std::clamp<Duration>(2 * pause_, kFirstTrialPause, kMaxTrialPause);
  waited_ = {};
}

void ConnectionScaler::on_paths_changed() {
  if (trial_.is_running() || count_ == least_) return;
  upwards_ = true;
  pause_ = {};
}

}  // namespace crossdock
