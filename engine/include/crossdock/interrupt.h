#pragma once

#include <functional>

#include "crossdock/api.h"

namespace crossdock {

/// Lets a caller interrupt the engine's long waits on this thread: `Endpoint::close`, `Region::close`, `Remote::close`
/// and `Peer::explain`. While the scope lives, they run `check` every 50 ms with no lock held. What `check` throws
/// leaves the call, which can be repeated. An empty function hides an outer scope.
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
