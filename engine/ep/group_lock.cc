#include "engine/ep/group_lock.h"

#include <stdexcept>
#include <thread>

#include "crossdock/error.h"
#include "crossdock/interrupt.h"

namespace crossdock::ep {

GroupLock::Guard GroupLock::acquire(Duration timeout) {
  if (is_forked_child()) throw Error(Fault::failed, "this group belongs to the parent process");
  Guard guard(mutex_, std::try_to_lock);
  if (guard) return guard;
  // Poll for the lock, so that Ctrl-C can end the wait for another thread's call.
  const Poll check_signals = InterruptScope::check;
  for (Poller poller(check_signals); !guard.try_lock();) {
    const Duration waited = poller.tick();
    if (waited >= timeout) close_pending_ = true;
    std::this_thread::sleep_for(poll_interval(waited));
  }
  return guard;
}

bool GroupLock::in_signal_handler() {
  if (is_forked_child()) return false;
  const Guard guard(mutex_, std::try_to_lock);
  return guard && running_handlers_;
}

void GroupLock::run_handlers(const Poll& action) {
  running_handlers_ = true;
  try {
    action();
  } catch (...) {
    running_handlers_ = false;
    interrupted_ = true;
    throw;
  }
  running_handlers_ = false;
}

void GroupLock::poll_signals() { run_handlers(InterruptScope::check); }

void GroupLock::cancel_if_closing() {
  if (!close_pending_ && !closed_) return;
  interrupted_ = true;
  throw Error(Fault::cancelled, "the group was closed while this call was waiting");
}

void GroupLock::require_outside_handler() const {
  if (running_handlers_)
    throw std::invalid_argument("a signal handler can't call a group that the program is waiting in");
}

void GroupLock::require_open() const {
  if (closed_) throw std::invalid_argument("the group is closed");
}

}  // namespace crossdock::ep
