#pragma once

#include <functional>
#include <optional>

#include "crossdock/error.h"
#include "engine/os/executor.h"

namespace crossdock {

/// Launches and polls GPU work for a peer's call, on a worker and with no lock held: a call into the driver can wait
/// for another thread's.
class GpuCall final : public os::Task {
 public:
  /// Is called until it gives a word, or throws.
  using Poll = std::function<std::optional<std::uint64_t>()>;
  /// Is called once, with the word or the error.
  using Finish = std::function<void(std::uint64_t word, const std::optional<Error>& error)>;

  GpuCall(os::Executor& workers, Poll poll, Finish finish)
      : Task(workers), poll_(std::move(poll)), finish_(std::move(finish)) {}

 private:
  os::Next step() override;

  Poll poll_;
  Finish finish_;
  Instant began_ = Clock::now();
};

}  // namespace crossdock
