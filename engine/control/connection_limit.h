#pragma once

#include <atomic>
#include <mutex>

#include "crossdock/limits.h"
#include "engine/os/clock.h"
#include "engine/os/fd.h"
#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {

/// Counts the connections that an endpoint has accepted, and reports when it runs out of room for more. Thread-safe.
class ConnectionLimit {
 public:
  void add() { ++accepted_; }
  void remove(std::size_t count = 1) { accepted_ -= count; }
  std::size_t accepted() const { return accepted_; }

  void require_room() const {
    if (accepted_ < limits::kConnections) return;
    throw Error(Fault::limit_exceeded,
                fmt::format("it has {} connections, which is the limit", group_digits(limits::kConnections)));
  }

  /// Whether a connection failed for want of descriptors or memory.
  static bool is_shortage(const std::exception& error) {
    const auto* system = dynamic_cast<const os::SystemError*>(&error);
    return system && (system->number() == EMFILE || system->number() == ENFILE || system->number() == ENOMEM);
  }

  /// Logs such a failure, at most once in ten seconds.
  void warn_of_shortage(const std::exception& error) {
    if (Clock::now() < next_warning_.load()) return;
    next_warning_ = Clock::now() + 10s;
    log(LogLevel::warning, fmt::format("a connection failed: {}", error.what()));
  }

 private:
  std::atomic<std::size_t> accepted_ = 0;
  std::atomic<Instant> next_warning_;
};

}  // namespace crossdock
