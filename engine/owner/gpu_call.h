#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "crossdock/error.h"
#include "engine/os/executor.h"

namespace crossdock {

/// Launches and polls GPU work for a peer's call, where no lock is held: a call into the driver can wait for another
/// thread's.
class GpuCall final : public os::Task {
 public:
  /// Tried until it gives a word, or throws.
  using Poll = std::function<std::optional<std::uint64_t>()>;

  GpuCall(os::Executor& executor, Poll poll, std::function<void()> finished)
      : Task(executor), poll_(std::move(poll)), finished_(std::move(finished)) {}

  /// Nothing while it runs. Throws what the poll threw. Safe on any thread.
  std::optional<std::uint64_t> result() const;

 private:
  os::Next step() override;

  Poll poll_;
  std::function<void()> finished_;
  Instant began_ = Clock::now();
  std::optional<std::uint64_t> word_;
  std::optional<Error> error_;
  std::atomic<bool> done_ = false;
};

}  // namespace crossdock
