#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/os/executor.h"

namespace crossdock {

/// One tick of a Ticker.
struct Tick {
  Instant now;
  /// When this process last resumed after being stopped. Silence before then was its own, and not a peer's.
  Instant resumed;
};

/// Calls its clients at intervals, so that they can check their deadlines. It sleeps while it has none. Thread-safe.
class Ticker {
 public:
  class Client {
   public:
    /// Runs on the loop with no lock held. Returns whether it wants another tick.
    virtual bool tick(const Tick& tick) = 0;

   protected:
    ~Client() = default;
  };

  Ticker(os::Executor& loop, Duration timeout);

  /// The client must not be ticking already. Safe under any lock.
  void add(std::weak_ptr<Client> client);

 private:
  os::Next step();

  const Duration timeout_;
  const std::shared_ptr<os::Task> task_;
  Instant resumed_;  ///< Only the task touches this.

  std::mutex mutex_;
  std::vector<std::weak_ptr<Client>> clients_;
  Instant due_ = kNever;
};

}  // namespace crossdock
