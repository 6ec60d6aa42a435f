#pragma once

// The lock of an ExpertGroup, and the rules for ending a call that waits while it holds that lock.

#include <atomic>
#include <mutex>

#include "engine/ep/host/polling.h"
#include "engine/os/fd.h"

namespace crossdock::ep {

/// A call holds the lock while it waits for peers, which may take many minutes. Such a wait ends early in two ways: a
/// signal handler throws, as on Ctrl-C; or a handler or another thread closes the group.
///
/// The lock is recursive, because signal handlers run within a wait, and may ask for statistics or close the group.
class GroupLock {
 public:
  using Guard = std::unique_lock<std::recursive_mutex>;

  // These five may be called without the lock.
  /// Throws in a forked child. After `timeout`, it asks the call that holds the lock to end, and goes on waiting.
  Guard acquire(Duration timeout = Duration::max());
  bool is_forked_child() const { return fork_guard_.inherited(); }
  bool in_signal_handler();
  bool is_close_pending() const { return close_pending_; }
  void set_close_pending(bool pending) { close_pending_ = pending; }

  /// Runs an action during which signal handlers may run. If the action throws, the group counts as interrupted.
  void run_handlers(const Poll& action);
  /// Runs the handlers of any signals that have arrived.
  void poll_signals();
  /// Throws Cancelled if a close is waiting for the current call to end.
  void cancel_if_closing();
  void require_outside_handler() const;

  /// Whether a wait has been cut short. The user then wants to get out, so closing waits only briefly for peers.
  bool was_interrupted() const { return interrupted_; }
  void set_interrupted(bool interrupted) { interrupted_ = interrupted; }

  bool is_closed() const { return closed_; }
  void mark_closed() { closed_ = true; }
  /// Throws std::invalid_argument once the group has been closed.
  void require_open() const;

 private:
  const os::ForkGuard fork_guard_;
  std::recursive_mutex mutex_;
  bool running_handlers_ = false;
  bool interrupted_ = false;
  bool closed_ = false;
  std::atomic<bool> close_pending_ = false;
};

}  // namespace crossdock::ep
