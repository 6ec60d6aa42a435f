#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/nccl/staging_queue.h"

namespace crossdock::nccl {

/// Bounds an endpoint's communicators, each of which holds a thread and GPU memory. Thread-safe.
///
/// Only idle ones are closed, so that no transfer is cut short. While more than the limit are at work, they all stay.
class CommunicatorLimit {
 public:
  /// A shorter pause may be one between two slices of a transfer.
  static constexpr Duration kIdleAfter = 1s;

  explicit CommunicatorLimit(std::size_t most) : most_(most) {}

  void add(std::shared_ptr<StagingQueue> staging_queue);
  /// Closes idle ones, the least recently used first, until the limit holds or none is left.
  void enforce(Instant now);

 private:
  std::size_t most_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<StagingQueue>> open_;
};

}  // namespace crossdock::nccl
