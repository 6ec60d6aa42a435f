#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/initiator/peer_transfer.h"
#include "engine/memory/gpu_ordering.h"

namespace crossdock {

/// Holds transfers back until the GPU work before them is done. Thread-safe, with a leaf lock.
///
/// It polls on the host. A stream that waited for an event would also hold up the streams that share its hardware
/// queue, so a late layer could delay an early one.
class GpuEventPoller final : public os::Task {
 public:
  using Task::Task;

  /// The transfer has a hold for this, which is released once all of the work is done.
  void hold(std::shared_ptr<PeerTransfer> transfer, GpuWorks works);
  /// Drops the transfers, after the endpoint's threads have stopped.
  void clear();

 private:
  struct Held {
    std::shared_ptr<PeerTransfer> transfer;
    GpuWorks works;
  };

  os::Next step() override;
  static bool try_to_release(Held& held);

  std::mutex mutex_;
  std::vector<Held> arrived_;
  // Only steps touch these two.
  std::vector<Held> held_;
  Instant last_change_;
};

}  // namespace crossdock
