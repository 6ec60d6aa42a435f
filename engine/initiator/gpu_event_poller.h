#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/device/gpu.h"
#include "engine/os/executor.h"

namespace crossdock {

using GpuWorks = std::vector<std::shared_ptr<GpuWork>>;

/// The work that `after` names for this memory, and that hasn't finished.
GpuWorks work_before(const After& after, const Span& span);

/// Drops what is done, and returns whether all of it is.
bool all_done(GpuWorks& works);

/// Holds transfers back until the GPU work before them is done.
///
/// It polls on the host. A stream that waited for an event would also hold up the streams that share its hardware
/// queue, so that a late layer could delay an early one.
class GpuEventPoller final : public os::Task {
 public:
  using Task::Task;

  void hold(std::shared_ptr<TransferState> operation, GpuWorks works);
  /// After the threads have stopped.
  void clear();

 private:
  struct Held {
    std::shared_ptr<TransferState> operation;
    GpuWorks works;
  };

  os::Next step() override;
  static bool release(Held& held);

  std::mutex mutex_;
  std::vector<Held> arrived_;
  std::vector<Held> held_;  ///< Only steps touch these two.
  Instant last_change_;
};

}  // namespace crossdock
