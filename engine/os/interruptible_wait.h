#pragma once

#include <functional>

#include "crossdock/interrupt.h"
#include "engine/os/clock.h"

namespace crossdock {

/// Calls `wait` with short timeouts until it returns true, and lets an InterruptScope throw in between. Returns false
/// if the time runs out. The caller holds no lock.
CROSSDOCK_API bool wait_interruptibly(Duration timeout, const std::function<bool(Duration)>& wait);

/// As `wait_interruptibly`, for a condition that can only be polled.
bool poll_interruptibly(Duration timeout, const std::function<bool()>& done);

}  // namespace crossdock
