#pragma once

// Lets an application interrupt the engine's long waits, as Python does for Ctrl-C.

#include <functional>

#include "crossdock/api.h"

namespace crossdock {

/// While the scope lives, the long waits of this thread call `check` every 50 ms, with no lock held. Those waits are
/// `Endpoint::close`, `Region::close`, `Remote::close` and `Peer::explain`. If `check` throws, the exception ends the
/// wait, and the call can be repeated. An empty function turns an outer scope off.
class CROSSDOCK_API InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  /// For the engine. Runs the check of this thread's innermost scope.
  static void check();

 private:
  std::function<void()> check_;
  InterruptScope* outer_;
};

}  // namespace crossdock
