#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/nccl/staging_queue.h"

namespace crossdock::nccl {

/// Bounds an endpoint's communicators, each of which holds a thread and GPU memory. Thread-safe.
///
/// Only idle communicators are closed, so that no transfer is interrupted. The limit can therefore be exceeded while
/// more communicators than that are busy.
class CommunicatorLimit {
 public:
  /// A shorter pause may only be the gap between two slices of a transfer.
  static constexpr Duration kIdleAfter = 1s;

  explicit CommunicatorLimit(std::size_t limit) : limit_(limit) {}

  void add(std::shared_ptr<StagingQueue> staging_queue);
  /// Closes idle communicators, the least recently used first, until the limit holds or no idle one is left.
  void enforce(Instant now);

 private:
  std::size_t limit_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<StagingQueue>> open_;
};

}  // namespace crossdock::nccl
