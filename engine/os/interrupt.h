#pragma once

#include <functional>
#include <span>

#include "crossdock/interrupt.h"
#include "crossdock/transfer.h"

namespace crossdock {

/// Calls `wait` with short timeouts until it returns true, and lets an InterruptScope throw in between. Returns false
/// if the time runs out. The caller holds no lock.
CROSSDOCK_API bool wait_interruptibly(Duration timeout, const std::function<bool(Duration)>& wait);

/// As above, until all of the transfers have ended.
bool wait_interruptibly(std::span<const Transfer> transfers, Duration timeout = Duration::max());

}  // namespace crossdock
