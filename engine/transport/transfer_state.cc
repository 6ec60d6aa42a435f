#include "engine/transport/transfer_state.h"

#include <utility>

#include "engine/os/mutex.h"
#include "engine/os/system.h"

namespace crossdock {

Error inherited_endpoint() {
  return {Fault::failed, "this endpoint belongs to the parent process; a forked child must make its own"};
}

void TransferState::require_own_process() const {
  if (fork_guard_.inherited()) throw inherited_endpoint();
}

bool TransferState::wait_until(Instant deadline) {
  assist(deadline);
  for (Instant now = Clock::now(); !ended() && now < deadline; now = Clock::now()) {
    const std::uint32_t state = state_.fetch_or(kAwaited) | kAwaited;
    if ((state & kEnded) == 0) os::futex_wait(&state_, state, deadline - now);
  }
  return ended();
}

void TransferState::watch(const std::shared_ptr<Watcher>& watcher) {
  {
    // `end` takes this mutex if it sees the bit, so either it finds the watcher or this call finds the transfer ended.
    const std::scoped_lock lock(watchers_mutex_);
    if ((state_.fetch_or(kWatched) & kEnded) == 0) {
      if (watchers_.size() == watchers_.capacity()) {
        std::erase_if(watchers_, [](const auto& weak) { return weak.expired(); });
      }
      watchers_.push_back(watcher);
      return;
    }
  }
  watcher->ended();
}

TransferState::Watchers TransferState::end() {
  const std::uint32_t state = state_.fetch_or(kEnded);
  if ((state & kAwaited) != 0) os::futex_wake(&state_);
  return (state & kWatched) != 0 ? take_watchers() : Watchers();
}

TransferState::Watchers TransferState::take_watchers() {
  const std::scoped_lock lock(watchers_mutex_);
  return std::exchange(watchers_, {});
}

void TransferState::tell(const Watchers& watchers) {
  os::assert_no_lock_held();
  for (const auto& weak : watchers) {
    if (const auto watcher = weak.lock()) watcher->ended();
  }
}

void TransferState::drop_handle() {
  if (--handles_ == 0 && has_report_ && report_raised_) report_->detached = true;
}

void TransferState::set_report(std::shared_ptr<FailureReport> report, bool raised) {
  report_ = std::move(report);
  report_raised_ = raised;
  // The last handle lowers the count before it reads this flag, so one of the two threads sees the other.
  has_report_ = true;
  if (handles_ == 0 && raised) report_->detached = true;
}

}  // namespace crossdock
