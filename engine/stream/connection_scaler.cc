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
  end_period(static_cast<double>(period_.bytes) / std::chrono::duration<double>(period_.busy).count(),
             2 * period_.backlog_bytes >= period_.bytes);
  period_ = {};
}

void ConnectionScaler::end_period(double rate, bool backlog) {
  switch (phase_) {
    case Phase::waiting:
      if (backlog && rate < rate_ / 2 && waited_ >= kFirstTrialPause) {  // A path in use has become congested.
        upwards_ = true;
        pause_ = {};
      }
      if (waited_ >= pause_ && (backlog || count_ > least_)) begin_trial(rate);
      return;
    case Phase::trying:
      tried_rate_ = rate;
      if (!more_are_faster(rate_)) return end_trial(!upwards_);
      phase_ = Phase::confirming;
      return;
    case Phase::confirming:
      return end_trial(more_are_faster(rate) == upwards_);
  }
}

bool ConnectionScaler::more_are_faster(double present_rate) const {
  return upwards_ ? tried_rate_ > kGainToGrow * present_rate : present_rate > kGainToKeep * tried_rate_;
}

void ConnectionScaler::begin_trial(double rate) {
  if (count_ == least_ || count_ == most_) upwards_ = count_ == least_;
  tried_ = upwards_ ? std::min(count_ + std::max(count_, kMinAdded), most_) : std::max(count_ / 2, least_);
  rate_ = rate;
  phase_ = Phase::trying;
}

void ConnectionScaler::end_trial(bool adopt) {
  // A network that has shown several paths may have more, which one draw of connections can miss.
  const bool draws_again = std::exchange(has_just_grown_, adopt && upwards_) && upwards_;
  if (adopt) {
    count_ = tried_;
    rate_ = tried_rate_;
  } else {
    tried_ = count_;
    upwards_ = draws_again || !upwards_;
  }
  // Trials follow each other at once only while they lead on in the same way.
  const bool leads_on = adopt ? count_ != least_ : draws_again;
  pause_ = leads_on ? 0ns : std::clamp<Duration>(2 * pause_, kFirstTrialPause, kMaxTrialPause);
  waited_ = {};
  phase_ = Phase::waiting;
}

void ConnectionScaler::on_paths_changed() {
  if (phase_ != Phase::waiting || count_ == least_) return;
  upwards_ = true;
  pause_ = {};
}

}  // namespace crossdock
