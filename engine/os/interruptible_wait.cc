#include "engine/os/interruptible_wait.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace crossdock {
namespace {

constexpr Duration kInterruptInterval = 50ms;
constexpr Duration kPollInterval = 200us;

thread_local InterruptScope* innermost_scope = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost_scope, this)) {}

InterruptScope::~InterruptScope() { innermost_scope = outer_; }

void InterruptScope::check() {
  const InterruptScope* scope = innermost_scope;
  if (!scope || !scope->check_) return;
  // The check may run a signal handler that calls the engine. Those calls are not this scope's to interrupt.
  const InterruptScope hidden(nullptr);
  scope->check_();
}

bool wait_interruptibly(Duration timeout, const std::function<bool(Duration)>& wait) {
  const Instant deadline = deadline_after(timeout);
  while (!wait(std::min<Duration>(deadline - Clock::now(), kInterruptInterval))) {
    if (Clock::now() >= deadline) return false;
    InterruptScope::check();
  }
  return true;
}

bool poll_interruptibly(Duration timeout, const std::function<bool()>& done) {
  return wait_interruptibly(timeout, [&](Duration turn) {
    for (const Instant end = Clock::now() + turn; !done(); std::this_thread::sleep_for(kPollInterval)) {
      if (Clock::now() >= end) return false;
    }
    return true;
  });
}

}  // namespace crossdock
